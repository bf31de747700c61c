// Validates the teacher's responses. Each parser returns the value, or the reason for rejecting the response.
import { extractJsonObject } from "../clients/response-json.ts";
import type { ChatResult } from "../clients/types.ts";
import { normalizeColumnName } from "../data/records/columns.ts";
import type { Aspect } from "../method/aspects.ts";
import { detectDegeneration } from "../method/degeneration.ts";
import { listTags, removeLabel } from "../method/format.ts";
import type { Example, Plan } from "../method/prompt.ts";
import { detectLanguage, detectProseLanguage, tokenizeWords } from "../method/text.ts";

const REFUSAL = /^(I['’]m sorry|I am sorry|sorry, |I (can['’]t|cannot) (help with|assist)|很?抱歉[，,]|对不起[，,])/i;
/** A shorter answer, such as a slogan or a name, can legitimately occur in the reasoning. */
const MIN_COPIED_TOKENS = 20;
const MIN_REASONING_TOKENS = 2;

const OTHER_LANGUAGE = "is not in the prompt's language";
const DEGENERATION_REASONS = {
  "near-empty": "is empty or nearly so",
  loop: "repeats itself",
  gibberish: "is gibberish",
  "other language": OTHER_LANGUAGE,
};

export function parseReasoningReply(reply: string, example: Example, aspects: readonly Aspect[]): ChatResult<string> {
  // Small teachers imitate the prompt's markup, and wrap their reply in a tag of their own.
  const value = reply.replace(/^\s*<(?!think>)[\p{L}_]+>\n|\n<\/(?!think>)[\p{L}_]+>\s*$/gu, "").trim();
  if (countWords(value) < MIN_REASONING_TOKENS) return { failure: DEGENERATION_REASONS["near-empty"] };
  const failure = REFUSAL.test(value) ? "is a refusal" : findRejectionReason(value, example, aspects);
  return failure ? { failure } : { value };
}

export function createPlanSchema(aspects: readonly Aspect[]): Record<string, unknown> {
  const required = aspects.map(({ tag }) => tag);
  const properties = Object.fromEntries(required.map((tag) => [tag, { type: "string" }]));
  return { type: "object", properties, required, additionalProperties: false };
}

export function parsePlanReply(reply: string, example: Example, aspects: readonly Aspect[]): ChatResult<Plan> {
  const fields = extractJsonObject(reply);
  if (!fields) return { failure: "is not a JSON object" };
  const value: Plan = {};
  for (const aspect of aspects) {
    const field =
      fields[aspect.tag] ??
      Object.entries(fields).find(([key]) => normalizeColumnName(key) === normalizeColumnName(aspect.tag))?.[1];
    value[aspect.tag] = typeof field === "string" ? removeLabel(field, aspect) : "";
    if (countWords(value[aspect.tag]) === 0) return { failure: `has no text for "${aspect.tag}"` };
  }
  const failure = findRejectionReason(Object.values(value).join("\n"), example, aspects);
  return failure ? { failure } : { value };
}

/** Ignores tags, because a response may only echo the prompt's markup. */
function countWords(text: string): number {
  return tokenizeWords(text.replace(/<\/?[\p{L}_]+>/gu, " ")).length;
}

function findRejectionReason(text: string, example: Example, aspects: readonly Aspect[]): string | undefined {
  const { instruction, answer = "" } = example;
  const [degeneration] = detectDegeneration(instruction, [text]);
  if (degeneration) return DEGENERATION_REASONS[degeneration];
  if (!text.isWellFormed()) return "has a lone surrogate";
  if (detectProseLanguage(text) !== detectLanguage(instruction)) return OTHER_LANGUAGE;
  const tag = listTags({ layout: "plan", aspects }).find((tag) => text.includes(tag));
  if (tag) return `holds the tag ${tag}`;
  const answerTokens = tokenizeWords(answer);
  const copiesAnswer =
    answerTokens.length >= MIN_COPIED_TOKENS && tokenizeWords(text).join(" ").includes(answerTokens.join(" "));
  return copiesAnswer ? "gives the whole answer away" : undefined;
}
