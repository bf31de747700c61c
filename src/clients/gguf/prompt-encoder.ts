// Tokenizes a chat and the prefill of its reply with the GGUF file's chat template.
import { Template } from "@huggingface/jinja";
import {
  type ChatHistoryItem,
  JinjaTemplateChatWrapper,
  type LlamaModel,
  LlamaText,
  resolveChatWrapper,
  SpecialTokensText,
  type Token,
} from "node-llama-cpp";
import { findThinkPrefill, removeThinkPrefill } from "../../method/think-block.ts";
import type { GgufInfo, GgufRequest } from "./protocol.ts";

/** An open or an empty think block at the end of a prompt. */
const THINK_SUFFIX = /<think>\s*(<\/think>\s*)?$/;

/** Only the template's tags and the prefill's tags become special tokens. */
export function createPromptEncoder(model: LlamaModel): GgufInfo & { encode(request: GgufRequest): Token[] } {
  const template = model.fileInfo.metadata.tokenizer.chat_template;
  const wrapper = template
    ? new JinjaTemplateChatWrapper({ template, tokenizer: model.tokenizer, reasoning: null })
    : resolveChatWrapper(model);
  const { bos, shouldPrependBosToken } = model.tokens;
  const thinkSuffix = template?.includes("<think>") ? renderThinkSuffix(template, model) : "";

  function encode({ messages, prefill }: GgufRequest): Token[] {
    const turns = messages.map(
      ({ role, content }): ChatHistoryItem =>
        role === "assistant" ? { type: "model", response: [content] } : { type: role, text: content },
    );
    const { contextText } = wrapper.generateContextState({ chatHistory: [...turns, { type: "model", response: [] }] });
    // The wrapper renders an empty assistant message, whose think block may differ from the generation prompt's.
    const values = contextText.values.map((value, index, { length }) =>
      index === length - 1 && value instanceof SpecialTokensText
        ? new SpecialTokensText(value.value.replace(THINK_SUFFIX, "") + removeThinkPrefill(thinkSuffix))
        : value,
    );
    const chatTokens = LlamaText(values).tokenize(model.tokenizer);
    if (shouldPrependBosToken && bos !== null && chatTokens[0] !== bos) chatTokens.unshift(bos);
    const reply = LlamaText(
      prefill.map((segment) => (typeof segment === "string" ? segment : new SpecialTokensText(segment.tag))),
    );
    return [...chatTokens, ...reply.tokenize(model.tokenizer, "trimLeadingSpace")];
  }
  return { encode, prefillsThink: findThinkPrefill(thinkSuffix) !== "" };
}

function renderThinkSuffix(template: string, { tokens }: LlamaModel): string {
  const prompt = new Template(template).render({
    messages: [{ role: "user", content: "Hello" }],
    add_generation_prompt: true,
    bos_token: tokens.bosString ?? "",
    eos_token: tokens.eosString ?? "",
  });
  return prompt.match(THINK_SUFFIX)?.[0] ?? "";
}
