// The Jinja template of an export. In other tools it must render the prompt that dpwriter gives the model.
import { Template } from "@huggingface/jinja";
import type { TokenizerSettings } from "../model/tokenizer/files.ts";
import type { ExportSource } from "./source.ts";

type NamedTokens = TokenizerSettings["namedTokens"];

/** `namedTokens` are the values with which dpwriter renders the template. */
export function buildChatTemplate({ renderer }: ExportSource, namedTokens: NamedTokens): string {
  const { chat, keepsThinkPrefill } = renderer;
  const variables = { ...pinNamedTokens(chat.template, namedTokens), ...pinThinking(chat.template, namedTokens) };
  const assignments = Object.entries(variables).map(
    ([name, value]) => `{% set ${name} = ${JSON.stringify(value)} %}\n`,
  );
  const body =
    chat.thinkPrefill && !keepsThinkPrefill ? removePrefill(chat.template, chat.thinkPrefill) : chat.template;
  return assignments.filter((assignment) => !body.includes(assignment)).join("") + body;
}

/** An export may have another EOS token than its base, and a GGUF has a BOS token even if its base has none. */
function pinNamedTokens(template: string, namedTokens: NamedTokens): Record<string, string> {
  const names = (["bos_token", "eos_token", "pad_token", "unk_token"] as const).filter((name) =>
    template.includes(name),
  );
  return Object.fromEntries(names.map((name) => [name, namedTokens[name] ?? ""]));
}

/** llama.cpp and Ollama pass `enable_thinking=true` by default, whereas dpwriter leaves it undefined. */
function pinThinking(source: string, namedTokens: NamedTokens): { enable_thinking?: false } {
  if (!source.includes("enable_thinking")) return {};
  const template = new Template(source);
  const context = { ...namedTokens, messages: [{ role: "user", content: "Hello" }], add_generation_prompt: true };
  const isOffByDefault = template.render(context) !== template.render({ ...context, enable_thinking: true });
  return isOffByDefault ? { enable_thinking: false } : {};
}

/** Captures the template's output and drops the trailing `prefill`, however the template produces it. */
function removePrefill(template: string, prefill: string): string {
  // Jinja drops one newline at the end of a template, and one after a block tag.
  return [
    "{% set rendered_chat %}",
    `${template.replace(/\r?\n$/, "")}{{ "" }}{% endset %}`,
    `{% if add_generation_prompt and rendered_chat.endswith(${JSON.stringify(prefill)}) %}`,
    `{{ rendered_chat[:-${prefill.length}] }}{% else %}{{ rendered_chat }}{% endif %}`,
  ].join("\n");
}
