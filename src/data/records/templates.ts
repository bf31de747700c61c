// Parses text that another tool has already rendered with a chat template, so that it is not templated twice.
import type { Message } from "../../method/prompt.ts";
import { RowError } from "./rows.ts";
import { normalizeNewlines } from "./values.ts";

interface Template {
  /** Matches the header of a turn. The first group captures the role. */
  header: RegExp;
  /** Its headers are ordinary words, which a text may also contain. */
  isPlainText?: boolean;
  /** What may precede the first header, as the system prompt. Default: nothing. */
  preamble?: RegExp;
}

const TEMPLATES: Template[] = [
  // ChatML and Phi-4.
  { header: /<\|im_start\|> ?(\w+)(?:<\|im_sep\|>)?/g },
  // Llama 3, Llama 4 and Granite.
  {
    header: /<\|(?:start_header_id|header_start|start_of_role)\|>(\w+)<\|(?:end_header_id|header_end|end_of_role)\|>/g,
  },
  // Gemma.
  { header: /<start_of_turn>(\w+)/g },
  // Zephyr, Phi-3, GLM and OpenAssistant.
  { header: /<\|(system|user|prompter|assistant|observation)\|>/g },
  // DeepSeek.
  { header: /<｜(User|Assistant)｜>/g, preamble: /^/ },
  // Llama 2 and Mistral.
  { header: /\[(\/?INST|SYSTEM_PROMPT)\]/g },
  // Alpaca, and Guanaco, which has no line break before a header.
  {
    header: /### ?(System|Instruction|Input|Human|User|Question|Response|Assistant|Answer)(?::|(?=\n|$))/g,
    isPlainText: true,
    preamble: /^/,
  },
  // Anthropic's HH, and Vicuna.
  { header: /(?<=^|\n)(System|Human|User|Assistant):/g, isPlainText: true },
  { header: /\b(SYSTEM|USER|ASSISTANT):/g, isPlainText: true, preamble: /^A chat between / },
];

const ROLE_ALIASES = new Map(
  Object.entries({
    inst: "user",
    "/inst": "assistant",
    system_prompt: "system",
    instruction: "user",
    question: "user",
    human: "user",
    prompter: "user",
    response: "assistant",
    answer: "assistant",
    model: "assistant",
  }),
);

const START_TOKENS =
  /^(?:\s*(?:<s>|<bos>|<\|(?:begin_of_text|startoftext|endoftext)\|>|<｜begin▁of▁sentence｜>|\[gMASK\]|<sop>))*/;
const END_TOKENS = [
  ...["im_end", "eot_id", "eot", "end", "endoftext", "end_of_text"].map((name) => `<|${name}|>`),
  ...["</s>", "<eos>", "<end_of_turn>", "<｜end▁of▁sentence｜>", "[/SYSTEM_PROMPT]"],
];
const SPECIAL_TOKEN = /<[|｜][\w▁]+[|｜]>/g;
/** What the templates of Alpaca and Llama 3.1 add to the system prompt. */
const BOILERPLATE =
  /^Below is an instruction that describes a task[^\n]*(?:\n?Write a response that[^\n]*)?|^Cutting Knowledge Date: .*\nToday Date: .*/;

export interface TemplatedChat {
  /** A role may be one that is not trained, such as "tool". */
  messages: { role: string; content: string }[];
  /** The start of an assistant's turn that has no end token, untrimmed; empty after a bare generation prompt. */
  prefill?: string;
  isPlainText: boolean;
  /** The first header, verbatim. */
  firstHeader: string;
}

/** Undefined unless `value` is a string that starts as a known template does. */
export function parseTemplate(value: unknown): TemplatedChat | undefined {
  if (typeof value !== "string" || !/[<[#]|(?:Assistant|ASSISTANT):/.test(value)) return undefined;
  const text = normalizeNewlines(value).replace(START_TOKENS, "").trimStart();
  for (const template of TEMPLATES) {
    const chat = splitTurns(text, template);
    if (chat) return chat;
  }
  return undefined;
}

function splitTurns(text: string, { header, isPlainText = false, preamble }: Template): TemplatedChat | undefined {
  const offset = text.search(header);
  if (offset < 0 || (offset > 0 && !preamble?.test(text))) return undefined;
  const messages = offset > 0 ? [{ role: "system", content: text.slice(0, offset) }] : [];
  const matches = [...text.matchAll(header)];
  for (const [index, match] of matches.entries()) {
    const name = match[1].toLowerCase();
    const role = ROLE_ALIASES.get(name) ?? name;
    const content = text.slice(match.index + match[0].length, matches[index + 1]?.index);
    const previous = messages.at(-1);
    if (name === "input" && previous?.role === "user")
      previous.content = `${previous.content.trim()}\n\n${content.trim()}`;
    else if (isPlainText && previous?.role === role) previous.content += match[0] + content;
    else messages.push({ role: name === "input" ? "user" : role, content });
  }
  const hasRole = (expected: Message["role"]): boolean => messages.some(({ role }) => role === expected);
  const last = messages[messages.length - 1];
  const hasEndToken = stripEndTokens(last.content) !== last.content.trim();
  // One header alone may be the subject of a request.
  const isChat =
    isPlainText || offset > 0 ? hasRole("user") && hasRole("assistant") : hasRole("assistant") || hasEndToken;
  // No turn starts with the punctuation that follows a header within a sentence.
  if (!isChat || (!isPlainText && messages.some(({ content }) => /^(?:[.,;?](?:\s|$)|[，。；？])/.test(content))))
    return undefined;
  if (!isPlainText) for (const { content } of messages) assertEndTokensAreTrailing(content);
  const isOpen = last.role === "assistant" && !hasEndToken;
  const prefill = isOpen ? last.content : undefined;
  return { messages: messages.flatMap(cleanMessage), prefill, isPlainText, firstHeader: matches[0][0] };
}

function assertEndTokensAreTrailing(content: string): void {
  const text = stripEndTokens(content);
  const token = END_TOKENS.find((candidate) => candidate !== "</s>" && text.includes(candidate));
  if (token) throw new RowError(`text follows ${token} outside any turn of the chat template`);
}

function cleanMessage({ role, content }: TemplatedChat["messages"][number]): TemplatedChat["messages"] {
  // Llama 2 repeats its start token before each of the user's turns.
  const text = stripEndTokens(content.trimEnd().replace(/<s>$/, ""));
  if (role === "system") {
    const system = text.replace(BOILERPLATE, "").trim();
    return system ? [{ role, content: system }] : [];
  }
  const [block, system] = (role === "user" && text.match(/^<<SYS>>(.*?)<<\/SYS>>/s)) || [];
  if (!block) return [{ role, content: text }];
  return [
    { role: "system", content: system },
    { role, content: text.slice(block.length) },
  ];
}

/** Trims `text` and removes its trailing end-of-turn tokens, except one that `prompt` mentions, which is then text. */
export function stripEndTokens(text: string, prompt = ""): string {
  let stripped = text.trim();
  if (!stripped.endsWith(">") && !stripped.endsWith("]")) return stripped;
  const tokens = END_TOKENS.filter((token) => !prompt.includes(token));
  // In HTML, <s>…</s> is a strikethrough.
  const elementStart = stripped.lastIndexOf("<s>");
  const elementEnd = elementStart < 0 ? -1 : stripped.indexOf("</s>", elementStart);
  for (;;) {
    const token = tokens.find((candidate) => stripped.endsWith(candidate));
    if (!token || stripped.length - token.length === elementEnd) return stripped;
    stripped = stripped.slice(0, -token.length).trimEnd();
  }
}

/** Throws RowError if `prompt`, which `parseTemplate` did not recognise, is delimited by special tokens all the same. */
export function assertNotTemplated(prompt: string): void {
  if (!/^<[|｜]/.test(prompt)) return;
  const tokens = prompt.match(SPECIAL_TOKEN) ?? [];
  if (tokens.length < 2) return;
  throw new RowError(`the prompt is in an unknown chat template (${tokens[0]}); save it as messages, or set verbatim`);
}
