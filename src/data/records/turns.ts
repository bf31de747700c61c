// Converts a record of any shape to the turns of a chat.
import { THINK } from "../../method/format.ts";
import { findThinkPrefill } from "../../method/think-block.ts";
import type { ReaderVersion } from "../../model/config/reader-version.ts";
import { isChat, parseTurns, type Turn } from "./chat.ts";
import { type ColumnMapping, type ExamplePart, getPartValue, hasAnswerColumn } from "./columns.ts";
import { splitSharedPrompt } from "./preference-pairs.ts";
import { type Fields, isRecord, RowError } from "./rows.ts";
import { assertNotTemplated, parseTemplate, stripEndTokens } from "./templates.ts";
import { parseJsonValue, parseTextValue } from "./values.ts";
import { restoreWritingPrompt } from "./writing-prompts.ts";

export interface TurnSettings {
  verbatim?: boolean;
  readerVersion: ReaderVersion;
}

interface Exchange {
  /** Each is a text, or a list of messages. */
  prompt: unknown;
  reply: unknown;
}

export function readTurns(
  record: Fields,
  mapping: ColumnMapping,
  { verbatim, readerVersion }: TurnSettings,
): { turns: Turn[]; isWritingPrompt: boolean } {
  const getPart = (part: ExamplePart): unknown => getPartValue(record, mapping, part);
  const parseChat = (value: unknown, fieldName: string): Turn[] => parseTurns(value, fieldName, readerVersion);
  const hasChatColumn = mapping.parts.messages.length > 0;
  const removesTemplates = readerVersion > 1 && !verbatim;

  let prompt = getPart("messages") ?? getPart("instruction");
  // If a chat ends with an answer, the answer column is a duplicate or a reference, so it is read lazily.
  let getReply = (): unknown => getPart("answer");
  const exchange = mapping.hasImplicitPrompt
    ? findImplicitPrompt(record, getReply())
    : removesTemplates && removeTemplate(prompt, getReply, hasChatColumn);
  if (mapping.hasImplicitPrompt && !exchange)
    throw new RowError("no prompt column, and no prompt within the answer's text");
  if (exchange) {
    prompt = exchange.prompt;
    getReply = () => exchange.reply;
  }

  let chat = hasChatColumn || isChat(prompt) ? parseChat(prompt, "chat") : undefined;
  if (removesTemplates) chat = chat?.flatMap((turn) => removeTurnTemplate(turn, readerVersion));
  let reply = chat?.at(-1)?.role === "assistant" ? undefined : getReply();
  const promptText = chat ? "" : parseTextValue(prompt, "prompt");
  if (removesTemplates) {
    assertNotTemplated(promptText);
    reply = removeReplyTemplate(reply, chat?.at(-1)?.content ?? promptText);
  }
  const replies = isChat(reply) ? parseChat(reply, "answer") : undefined;
  const answerText = replies ? "" : parseTextValue(reply, "answer");
  const restoredTexts = !verbatim && restoreWritingPrompt(promptText, answerText, hasAnswerColumn(mapping, "story"));
  const [instruction, answer] = restoredTexts || [promptText, answerText];

  const content = [instruction, parseTextValue(getPart("input"), "input")].filter(Boolean).join("\n\n");
  const promptTurns = readHistory(getPart("history"), readerVersion).concat(chat ?? { role: "user", content });
  const answerTurns: Turn[] = replies ?? (answer ? [{ role: "assistant", content: answer }] : []);
  // Preference data may have the complete chat in `chosen`.
  const lastPrompt = promptTurns.at(-1)?.content;
  const repeatsPrompt =
    readerVersion > 1 && answerTurns.some((turn) => turn.role === "user" && turn.content === lastPrompt);
  const isCompleteChat = repeatsPrompt || (answerTurns[0] && answerTurns[0].role !== "assistant");
  const turns = isCompleteChat ? answerTurns : [...promptTurns, ...answerTurns];
  return { turns: removesTemplates ? stripAnswerEndTokens(turns) : turns, isWritingPrompt: Boolean(restoredTexts) };
}

/** Alpaca's pairs are ordinary turns. An array of messages, as in dpwriter's rows, is context only. */
function readHistory(value: unknown, readerVersion: ReaderVersion): Turn[] {
  const history = value === undefined ? [] : parseJsonValue(value, "history");
  const isContextOnly = Array.isArray(history) && isRecord(history[0]);
  return parseTurns(history, "history", readerVersion).map((turn) => ({ ...turn, isContextOnly }));
}

/** Finds the prompt within the `answer` column of a record that has no prompt column. */
export function findImplicitPrompt(record: Fields, answer: unknown): Exchange | undefined {
  if (isChat(answer)) return { prompt: answer, reply: undefined };
  return removeTemplate(answer, () => undefined, true) ?? splitSharedPrompt(record, answer);
}

/** `isTranscript` is true if `text` is expected to be a complete chat. */
function removeTemplate(text: unknown, getReply: () => unknown, isTranscript: boolean): Exchange | undefined {
  const chat = parseTemplate(text);
  if (!chat) return undefined;
  const { messages, prefill, isPlainText } = chat;
  const endsInGenerationPrompt = prefill !== undefined && isGenerationPrompt(prefill);
  // A request may quote a dialogue, or have Markdown headings.
  if (isPlainText && !isTranscript && !endsInGenerationPrompt) return undefined;
  const reply = getReply();
  if (endsInGenerationPrompt) return { prompt: messages.slice(0, -1), reply: restoreThinkPrefill(prefill, reply) };
  if (prefill === undefined || isTranscript || typeof reply !== "string") return { prompt: messages, reply };
  return { prompt: messages.slice(0, -1), reply: prefill + reply };
}

/** A converter may put a rendered prompt into a user's message. The turns within it are context only. */
function removeTurnTemplate(turn: Turn, readerVersion: ReaderVersion): Turn[] {
  // A message that does not end in a header is not parsed, so a transcript that it quotes cannot be rejected.
  const endsInHeader = turn.role === "user" && /(?:[>\]]|assistant|model)$/.test(turn.content);
  const chat = endsInHeader ? parseTemplate(turn.content) : undefined;
  if (!chat || chat.isPlainText || !isGenerationPrompt(chat.prefill)) return [turn];
  const innerTurns = parseTurns(chat.messages.slice(0, -1), "chat", readerVersion);
  return innerTurns.map((innerTurn) => ({ ...innerTurn, isContextOnly: true }));
}

function isGenerationPrompt(prefill?: string): boolean {
  return prefill !== undefined && /^\s*(<think>\s*(<\/think>\s*)?)?$/.test(prefill);
}

/** A completion closes the think block that its prompt opened, wherever its closing tag is. */
function restoreThinkPrefill(prefill: string, reply: unknown): unknown {
  const closesBlock = typeof reply === "string" && reply.includes(THINK.close) && !reply.includes(THINK.open);
  return closesBlock ? findThinkPrefill(prefill) + reply : reply;
}

/** A completion may start with the assistant's header, or repeat the complete chat. */
function removeReplyTemplate(reply: unknown, instruction: string): unknown {
  const chat = parseTemplate(reply);
  if (!chat) return reply;
  const repeatsInstruction = chat.messages.some(({ role, content }) => role === "user" && content === instruction);
  const mayBeText = chat.isPlainText || instruction.includes(chat.firstHeader);
  return !mayBeText || repeatsInstruction ? chat.messages : reply;
}

function stripAnswerEndTokens(turns: Turn[]): Turn[] {
  return turns.map((turn, index) =>
    turn.role === "assistant" ? { ...turn, content: stripEndTokens(turn.content, turns[index - 1]?.content) } : turn,
  );
}
