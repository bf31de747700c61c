import { join } from "node:path";
import { z } from "zod";
import type { Message } from "../../method/prompt.ts";
import { findThinkPrefill, removeThinkPrefill } from "../../method/think-block.ts";
import { FormatError } from "../../util/errors.ts";
import { readOptionalJson } from "../../util/files.ts";
import { readTokenizerSettings } from "../tokenizer/files.ts";
import { CONTINUATION, type Tokenizer } from "../tokenizer/tokenizer.ts";
import { compileChatTemplate } from "./template.ts";

export interface Chat {
  /** The messages and the opening of the assistant's turn, without any `<think>` that the template leaves open. */
  prompt(messages: readonly Message[]): number[];
  /** Like `prompt`, but keeps that `<think>`, exactly as the template renders it. */
  promptWithPrefill(messages: readonly Message[]): number[];
  /** The `<think>` and whitespace that the template leaves open; "" if none. */
  readonly thinkPrefill: string;
  /** The messages without a generation prompt: the input of a reward model. */
  conversation(messages: readonly Message[]): number[];
  /** The token that closes an assistant's turn. */
  readonly endOfTurn: number;
  /** Every token that ends sampling, `endOfTurn` first. */
  readonly stops: readonly number[];
  /** The Jinja template, for other tools. */
  readonly template: string;
}

/** A PEFT adapter's changes to its base's tokenizer. A run that starts from the adapter inherits them. */
export const inheritedTokenizerSchema = z.object({
  tokens: z.array(z.string().min(1)),
  chatTemplate: z.string().optional(),
  namedTokens: z.record(z.string(), z.string()),
});

export type InheritedTokenizerSettings = z.output<typeof inheritedTokenizerSchema>;

/** Templates split an assistant's message at these tags, even if they are not control tokens. */
const REASONING_TAGS = ["<think>", "</think>"];

/** During rendering, a tag in a message is escaped as its index between two copies of this Unicode noncharacter. */
const ESCAPE = "\ufdd0";
const ESCAPE_SEQUENCE = new RegExp(`${ESCAPE}(\\d+)${ESCAPE}`, "g");

const eosSchema = z.object({ eos_token_id: z.union([z.int(), z.array(z.int())]).nullish() });

/** `date` (YYYY-MM-DD) is what a template prints as today, so that a resumed run sees the same ids. */
export async function loadChat(
  directory: string,
  tokenizer: Tokenizer,
  { date, inherited }: { date: string; inherited?: InheritedTokenizerSettings },
): Promise<Chat> {
  const settings = await readTokenizerSettings(directory);
  Object.assign(settings.namedTokens, inherited?.namedTokens);
  const template = compileChatTemplate(settings, tokenizer, date, inherited?.chatTemplate);
  const { controls } = tokenizer;
  const controlPattern = createAlternation([...controls.keys()]);
  const escapedTags = [ESCAPE, ...REASONING_TAGS, ...controls.keys()];
  const escapedTagPattern = createAlternation(escapedTags);
  const getTokenId = (token?: string): number | undefined => (token ? tokenizer.idOf(token) : undefined);

  /** Every control token in the result comes from the template, never from `messages`. */
  function render(messages: readonly Message[], addGenerationPrompt: boolean): string {
    const escapeTags = (text: string): string =>
      text.replace(escapedTagPattern, (tag) => ESCAPE + escapedTags.indexOf(tag) + ESCAPE);
    const escapedMessages = messages.map(({ role, content }) => ({ role, content: escapeTags(content) }));
    const firstTurnIndex = escapedMessages[0]?.role === "system" ? 1 : 0;
    if (escapedMessages[firstTurnIndex]?.role === "assistant") {
      try {
        return template.render(escapedMessages, addGenerationPrompt);
      } catch {
        // Llama 2's template, among others, raises an error unless the user speaks first.
        escapedMessages.splice(firstTurnIndex, 0, { role: "user", content: "" });
      }
    }
    return template.render(escapedMessages, addGenerationPrompt);
  }

  function encode(rendered: string): number[] {
    // Text, control token, text, ..., text.
    const parts = rendered.split(controlPattern);
    return parts.flatMap((part, index) => {
      const control = controls.get(part);
      if (control) return [control.id];
      let text = part.replace(ESCAPE_SEQUENCE, (_, position) => escapedTags[position]);
      if (controls.get(parts[index - 1])?.rstrip) text = text.trimStart();
      if (controls.get(parts[index + 1])?.lstrip) text = text.trimEnd();
      return tokenizer.encode(index === 0 ? text : CONTINUATION + text);
    });
  }

  function encodeConversation(messages: readonly Message[]): number[] {
    const ids = encode(render(messages, false));
    // Reward models are trained on the template's text passed through the tokenizer, which may add the BOS.
    const leadingId = getTokenId(tokenizer.leadingToken);
    return leadingId === undefined || ids[0] === leadingId ? ids : [leadingId, ...ids];
  }

  const reply = "A reply to find again";
  const probeMessages: Message[] = [
    { role: "user", content: "Hello" },
    { role: "assistant", content: reply },
  ];
  const closingToken = render(probeMessages, false).split(reply)[1]?.match(controlPattern)?.[0];
  const configuredStops = await readConfiguredStops(directory);
  const candidates = [getTokenId(closingToken), getTokenId(settings.namedTokens.eos_token), ...configuredStops];
  const stops = [...new Set(candidates)].filter(
    (id): id is number => id !== undefined && id >= 0 && id < tokenizer.size,
  );
  if (stops.length === 0) {
    throw new FormatError(
      `${join(directory, "tokenizer_config.json")}: no eos_token, and no chat template that closes a turn`,
    );
  }

  return {
    prompt: (messages) => encode(removeThinkPrefill(render(messages, true))),
    promptWithPrefill: (messages) => encode(render(messages, true)),
    thinkPrefill: findThinkPrefill(render(probeMessages.slice(0, 1), true)),
    conversation: encodeConversation,
    template: template.portableSource,
    endOfTurn: stops[0],
    stops,
  };
}

/** A pattern that captures any of `strings`, preferring the longest as tokenizers do. */
function createAlternation(strings: string[]): RegExp {
  const literals = strings.toSorted((a, b) => b.length - a.length).map(RegExp.escape);
  return new RegExp(`(${literals.join("|") || "(?!)"})`, "g");
}

async function readConfiguredStops(directory: string): Promise<number[]> {
  const files = ["config.json", "generation_config.json"];
  const configs = await Promise.all(files.map((name) => readOptionalJson(join(directory, name), eosSchema)));
  return configs.flatMap((config) => config?.eos_token_id ?? []);
}
