// The tokenizer routes of vLLM and SGLang. Neither call adds a BOS by default.
import { z } from "zod";
import type { Message } from "../../method/prompt.ts";
import type { HttpClient } from "./http.ts";

type TokenizeInput = { prompt: string; add_special_tokens?: boolean } | ChatInput;
type ChatInput = { messages: readonly Message[]; add_generation_prompt: boolean; chat_template_kwargs?: unknown };

const tokensSchema = z.object({ tokens: z.array(z.int()) });
/** vLLM calls it `prompt`, SGLang `text`. */
const textSchema = z.union([z.object({ prompt: z.string() }), z.object({ text: z.string() })]);

export async function tokenize(http: HttpClient, model: string, input: TokenizeInput): Promise<number[]> {
  return (await http.requestJson("/tokenize", { model, add_special_tokens: false, ...input }, tokensSchema)).tokens;
}

export async function detokenize(http: HttpClient, model: string, tokens: number[]): Promise<string> {
  const response = await http.requestJson("/detokenize", { model, tokens, skip_special_tokens: false }, textSchema);
  return "prompt" in response ? response.prompt : response.text;
}
