// Parses chats in the formats of OpenAI's API, ShareGPT and Alpaca's `history`.
import type { Message } from "../../method/prompt.ts";
import type { ReaderVersion } from "../../model/config/reader-version.ts";
import { hasMaskedSpan, isMasked } from "./masks.ts";
import { type Fields, isNonEmpty, isRecord, RowError } from "./rows.ts";
import { parseJsonValue, parseTextValue } from "./values.ts";

export interface Turn extends Message {
  reasoning?: string;
  /** An assistant turn that is part of the history but yields no example. */
  isContextOnly?: boolean;
}

const ROLES = new Map<string, Message["role"]>([
  ...["system", "developer"].map((name) => [name, "system"] as const),
  ...["user", "human", "prompter"].map((name) => [name, "user"] as const),
  ...["assistant", "gpt", "chatgpt", "model", "bot", "ai"].map((name) => [name, "assistant"] as const),
]);

/** Whether a prompt or answer column contains messages, as an array or as a JSON string. */
export function isChat(value: unknown): boolean {
  if (typeof value === "string") return /^\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:/.test(value);
  const first = Array.isArray(value) ? value[0] : value;
  return isRecord(first) && isNonEmpty(getRole(lowercaseKeys(first)));
}

export function parseTurns(value: unknown, fieldName: string, readerVersion: ReaderVersion): Turn[] {
  if (!isNonEmpty(value)) return [];
  return [parseJsonValue(value, fieldName)].flat().flatMap((item): Turn[] => {
    if (isRecord(item)) return [parseTurn(readerVersion > 1 ? applyMasks(lowercaseKeys(item)) : lowercaseKeys(item))];
    if (!Array.isArray(item) || item.length !== 2) throw new RowError(`the ${fieldName} is not a list of messages`);
    return [
      { role: "user", content: parseTextValue(item[0], fieldName) },
      { role: "assistant", content: parseTextValue(item[1], fieldName) },
    ];
  });
}

function lowercaseKeys(fields: Fields): Fields {
  return Object.fromEntries(Object.entries(fields).map(([name, value]) => [name.trim().toLowerCase(), value]));
}

function getRole(message: Fields): unknown {
  return message.role ?? message.from;
}

/** Rewrites every kind of loss mask as `weight: 0`, and removes reasoning that is masked by itself. */
function applyMasks(message: Fields): Fields {
  const result = { ...message };
  const isMaskedReasoning = (part: unknown): boolean => isRecord(part) && isReasoningType(part.type) && isMasked(part);
  if (Array.isArray(message.content)) result.content = message.content.filter((part) => !isMaskedReasoning(part));
  for (const key of ["reasoning_content", "reasoning", "thinking"]) {
    const parts = message[key];
    if (hasMaskedSpan(parts) || hasMaskedSpan(message.reasoning_train_detail)) result[key] = undefined;
    else if (Array.isArray(parts)) result[key] = parseContent(parts).content;
  }
  if (isMasked(message) || hasMaskedSpan(result.content)) result.weight = 0;
  return result;
}

function isReasoningType(type: unknown): boolean {
  return type === "reasoning" || type === "thinking";
}

function parseTurn(message: Fields): Turn {
  const name = parseTextValue(getRole(message), "role").toLowerCase();
  const role = ROLES.get(name);
  if (!role)
    throw new RowError(name ? `a message has the role "${name}", which is not trained` : "a message has no role");
  if (isNonEmpty(message.tool_calls) || isNonEmpty(message.function_call)) throw new RowError("the chat calls a tool");
  const { content, reasoning } = parseContent(message.content ?? message.value ?? message.text);
  const reasoningField = message.reasoning_content ?? message.reasoning ?? message.thinking;
  const weight = message.weight ?? message.loss_weight;
  const isContextOnly = typeof weight !== "object" && Number(weight) === 0;
  return { role, content, reasoning: parseTextValue(reasoningField, "reasoning") || reasoning, isContextOnly };
}

/** A message's content is a string or an array of typed parts. */
function parseContent(value: unknown): { content: string; reasoning: string } {
  if (!Array.isArray(value)) return { content: parseTextValue(value, "message"), reasoning: "" };
  const content: string[] = [];
  const reasoning: string[] = [];
  for (const part of value) {
    const { type: rawType, text, value, thinking } = isRecord(part) ? part : ({ text: part } as Fields);
    const type = parseTextValue(rawType, "type of a message's part") || "text";
    const isReasoning = isReasoningType(type);
    if (!isReasoning && !/^(\w+_)?text$/.test(type)) throw new RowError(`a message has a part of type "${type}"`);
    (isReasoning ? reasoning : content).push(parseTextValue(text ?? value ?? thinking, "message"));
  }
  return { content: content.join("\n").trim(), reasoning: reasoning.join("\n").trim() };
}
