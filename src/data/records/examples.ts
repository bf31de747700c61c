// Converts a record to examples.
import { isDeepStrictEqual } from "node:util";
import { type Aspect, DEFAULT_ASPECTS } from "../../method/aspects.ts";
import { parseStoredResponse, removeLabel, THINK } from "../../method/format.ts";
import type { Example, Message, Plan } from "../../method/prompt.ts";
import { startsInsideThinkBlock } from "../../method/think-block.ts";
import type { Turn } from "./chat.ts";
import { type ColumnMapping, getNestedValue, getPartValue, hasAnswerColumn, normalizeColumnName } from "./columns.ts";
import { type Fields, isRecord, NO_PROMPT, RowError } from "./rows.ts";
import { readTurns, type TurnSettings } from "./turns.ts";
import { parseJsonValue, parseTextValue } from "./values.ts";

/** Each example repeats the preceding turns, so the total size is quadratic in the turn count. */
const MAX_TURNS = 1000;

export type Shape =
  "dpwriter" | "messages" | "sharegpt" | "alpaca" | "prompt-completion" | "prompts" | "writingprompts";

type Response = Pick<Example, "plan" | "reasoning" | "answer">;

export interface ExampleSettings extends TurnSettings {
  aspects: readonly Aspect[];
  /** Whether the last prompt yields an example even if its answer is masked. */
  keepsLastPrompt: boolean;
}

/** Returns one example per assistant turn, and one for a prompt that has no answer. Throws RowError. */
export function convertRecord(
  record: Fields,
  mapping: ColumnMapping,
  settings: ExampleSettings,
): { shape: Shape; examples: Example[] } {
  const { aspects, readerVersion } = settings;
  const { turns, isWritingPrompt } = readTurns(record, mapping, settings);
  const examples = convertTurns(turns, readSystemPrompt(record, mapping), settings);

  const lastExample = examples[examples.length - 1];
  // These columns belong to the last turn, which yields no example if it is masked.
  if (readerVersion === 1 || !turns.at(-1)?.isContextOnly) {
    mergeResponse(lastExample, { plan: readPlan(record, mapping, aspects) });
    const reasoning = parseTextValue(getPartValue(record, mapping, "reasoning"), "reasoning");
    mergeText(lastExample, "reasoning", reasoning, settings);
  }
  if (readerVersion > 1) examples.forEach(assertWellFormed);
  return { shape: isWritingPrompt ? "writingprompts" : detectShape(lastExample, record, mapping), examples };
}

/** Returns the record's last prompt with its history, ignoring its answer and loss masks. Throws RowError. */
export function extractPrompt(record: Fields, mapping: ColumnMapping, settings: ExampleSettings): Example {
  const parts = { ...mapping.parts, answer: mapping.hasImplicitPrompt ? mapping.parts.answer : [] };
  const { turns } = readTurns(record, { ...mapping, parts }, settings);
  const promptTurns = turns.slice(0, turns.findLastIndex(({ role }) => role === "user") + 1);
  const prompt = convertTurns(promptTurns, readSystemPrompt(record, mapping), settings).at(-1) as Example;
  assertWellFormed(prompt);
  return prompt;
}

function readSystemPrompt(record: Fields, mapping: ColumnMapping): string {
  return parseTextValue(getPartValue(record, mapping, "system"), "system prompt");
}

/** A tokenizer would read half of a surrogate pair as U+FFFD. */
function assertWellFormed({ system, history, instruction, plan, reasoning, answer }: Example): void {
  const texts = [system, instruction, reasoning, answer];
  if (plan) texts.push(...Object.values(plan));
  if (history) texts.push(...history.map(({ content }) => content));
  if (texts.some((text) => text && !text.isWellFormed()))
    throw new RowError("a text has a damaged character (a lone surrogate)");
}

function detectShape({ plan, answer }: Example, record: Fields, mapping: ColumnMapping): Shape {
  const chat = getPartValue(record, mapping, "messages");
  if (plan) return "dpwriter";
  if (mapping.parts.messages.length > 0) return Array.isArray(chat) && chat[0]?.from ? "sharegpt" : "messages";
  if (!answer) return "prompts";
  return hasAnswerColumn(mapping, "output") ? "alpaca" : "prompt-completion";
}

function convertTurns(allTurns: Turn[], systemColumn: string, settings: ExampleSettings): Example[] {
  const { readerVersion } = settings;
  if (allTurns.length > MAX_TURNS) throw new RowError(`the chat is over the limit of ${MAX_TURNS} messages`);
  const systemTurn = allTurns[0]?.role === "system" ? allTurns[0].content : undefined;
  const dialogue = systemTurn === undefined ? allTurns : allTurns.slice(1);
  const system = systemTurn || systemColumn;
  if (systemColumn && system !== systemColumn) throw new RowError("the row has two different system prompts");
  // An opening assistant turn answers no prompt, so it is context only. Some tools put an empty user turn before it.
  const start = readerVersion > 1 ? dialogue.findIndex(({ role, content }) => role !== "assistant" && content) : 0;
  const turns = dialogue.slice(start);
  if (start < 0 || !turns[0]?.content) throw new RowError(NO_PROMPT);
  const misplacedIndex = turns.findIndex(({ role }, i) => role !== (i % 2 ? "assistant" : "user"));
  if (misplacedIndex >= 0) {
    const messageNumber = misplacedIndex + 1 + allTurns.length - turns.length;
    const { role } = turns[misplacedIndex];
    throw new RowError(`message ${messageNumber} is the ${role}'s, but user and assistant must take turns`);
  }

  const examples: Example[] = [];
  const history: Message[] = [];
  for (const { role, content } of dialogue.slice(0, start)) {
    const greeting: Example = { instruction: "" };
    mergeText(greeting, "answer", content, settings);
    if (greeting.answer) history.push({ role, content: greeting.answer });
  }
  for (let i = 0; i < turns.length; i += 2) {
    const instruction = turns[i].content;
    const reply = turns.at(i + 1);
    const example: Example = { instruction };
    if (system) example.system = system;
    if (history.length > 0) example.history = [...history];
    if (reply) mergeText(example, "answer", reply.content, settings);
    if (reply?.reasoning) mergeText(example, "reasoning", reply.reasoning, settings);
    if (!instruction || (!example.answer && i + 2 < turns.length)) throw new RowError("the chat has an empty message");
    if (!reply?.isContextOnly) examples.push(example);
    else if (settings.keepsLastPrompt && i + 2 === turns.length) examples.push(omitResponse(example));
    history.push({ role: "user", content: instruction }, { role: "assistant", content: example.answer ?? "" });
  }
  if (examples.length === 0) throw new RowError("every answer in the chat is marked as not to be trained");
  return examples;
}

function omitResponse({ plan, reasoning, answer, ...prompt }: Example): Example {
  return prompt;
}

/** Adds `text` to `example` as `part`, unless it starts with a think block. A tag at any other position is literal. */
function mergeText(example: Example, part: "answer" | "reasoning", text: string, settings: ExampleSettings): void {
  // If a model's template opens the think block, its stored output has only the closing tag.
  const mayBeUnpaired = settings.readerVersion > 1 && !example.instruction.includes(THINK.close);
  const fullText = mayBeUnpaired && startsInsideThinkBlock(text) ? THINK.open + text : text;
  const response = fullText.startsWith(THINK.open) ? parseResponse(fullText, settings.aspects) : { [part]: text };
  mergeResponse(example, response);
}

/** `text` must start with <think>. */
function parseResponse(text: string, aspects: readonly Aspect[]): Response {
  // A default aspect that the user has removed is still part of the plan, and must not be parsed as reasoning.
  const removedAspects = DEFAULT_ASPECTS.filter(({ tag }) => !aspects.some((aspect) => aspect.tag === tag));
  const parts = parseStoredResponse(text, [...aspects, ...removedAspects]);
  if (!parts) throw new RowError(`${THINK.open} is never closed`);
  const answer = parts.answer.match(/^<answer>(.*)<\/answer>$/s)?.[1].trim() ?? parts.answer;
  return { plan: Object.keys(parts.plan).length > 0 ? parts.plan : undefined, reasoning: parts.reasoning, answer };
}

function mergeResponse(example: Example, response: Response): void {
  for (const part of ["plan", "reasoning", "answer"] as const) {
    if (!response[part]) continue;
    if (example[part] && !isDeepStrictEqual(example[part], response[part])) {
      throw new RowError(`the row has a ${part} in ${THINK.open} and another beside it; set columns.${part} to null`);
    }
    Object.assign(example, { [part]: response[part] });
  }
}

function readPlan(record: Fields, mapping: ColumnMapping, aspects: readonly Aspect[]): Plan | undefined {
  const value = getPartValue(record, mapping, "plan");
  if (value === undefined && mapping.aspects.length === 0) return undefined;
  if (typeof value === "string" && !value.trimStart().startsWith("{")) {
    const { plan, reasoning } = parseResponse(THINK.open + parseTextValue(value, "plan") + THINK.close, aspects);
    if (plan && !reasoning) return plan;
    throw new RowError("the plan is not divided into aspects; set columns.plan to null, or columns.reasoning to it");
  }
  const fields =
    parseJsonValue(value, "plan") ??
    Object.fromEntries(mapping.aspects.map(([tag, path]) => [tag, getNestedValue(record, path)]));
  if (!isRecord(fields)) throw new RowError("the plan is not an object with a text for each aspect");
  const texts = Object.entries(fields).flatMap(([name, field]) => {
    const aspect =
      aspects.find(({ tag }) => tag === name) ??
      aspects.find(({ tag }) => normalizeColumnName(tag) === normalizeColumnName(name));
    const text = aspect ? removeLabel(parseTextValue(field, "plan"), aspect) : parseTextValue(field, "plan");
    return text ? [[aspect?.tag ?? name, text]] : [];
  });
  return texts.length > 0 ? Object.fromEntries(texts) : undefined;
}
