// The response format: <think>, one tagged aspect a line, reasoning, </think>, the answer.

import type { Aspect } from "./aspects.ts";
import type { Plan } from "./prompt.ts";
import type { Language } from "./text.ts";

export const LAYOUTS = ["plan+reasoning", "plan", "reasoning", "answer"] as const;
export type Layout = (typeof LAYOUTS)[number];

export interface Format {
  layout: Layout;
  aspects: readonly Aspect[];
}

/** Plain text or a tag. Text that looks like a tag stays a string. */
export type Segment = string | { tag: string };

export interface ResponseSections {
  plan: Plan;
  reasoning: string;
  answer: string;
}

export interface Draft extends ResponseSections {
  /** The format error; absent if it is well formed. */
  problem?: string;
  /** Whether it was truncated at the token limit. */
  cut: boolean;
}

export const THINK = { open: "<think>", close: "</think>" };
const getOpeningTag = ({ tag }: Aspect): string => `<${tag}>`;
export const getClosingTag = ({ tag }: Aspect): string => `</${tag}>`;

/** The aspects that the layout includes. */
export function getPlannedAspects({ layout, aspects }: Format): readonly Aspect[] {
  return layout.startsWith("plan") ? aspects : [];
}

/** The first part of the layout, before the answer, that a row has no text for. */
export function findMissingSection({ plan, reasoning }: Partial<ResponseSections>, format: Format): string | undefined {
  const aspect = getPlannedAspects(format).find(({ tag }) => !plan?.[tag]);
  if (aspect) return plan ? `"${aspect.tag}" in its plan` : "plan";
  return format.layout.endsWith("reasoning") && !reasoning ? "reasoning" : undefined;
}

export function listTags(format: Format): string[] {
  if (format.layout === "answer") return [];
  return [THINK.open, THINK.close, ...getPlannedAspects(format).flatMap((a) => [getOpeningTag(a), getClosingTag(a)])];
}

export function getLabel(aspect: Aspect, language: Language): string {
  return (language === "zh" && aspect.chineseLabel) || aspect.label;
}

/** The separator between a label and its text. */
export function getLabelSeparator(label: string): string {
  return /[\x21-\x7e]$/.test(label) ? " " : "";
}

// A response is a list of spans, split wherever branching passes from forced to sampled text. Each is tokenized
// alone, so that the cold start trains on the same ids that branching forces.

export const THINK_OPENING: Segment[] = [{ tag: THINK.open }, "\n"];

export function formatAspectOpening(aspect: Aspect, language: Language): Segment[] {
  return [{ tag: getOpeningTag(aspect) }, getLabel(aspect, language)];
}

export function formatAspectBody(aspect: Aspect, language: Language, text: string): Segment[] {
  return [getLabelSeparator(getLabel(aspect, language)) + text, { tag: getClosingTag(aspect) }, "\n"];
}

export function formatResponse(
  { plan, reasoning, answer }: ResponseSections,
  format: Format,
  language: Language,
): Segment[][] {
  if (format.layout === "answer") return [[answer]];
  return [
    THINK_OPENING,
    ...getPlannedAspects(format).flatMap((a) => [
      formatAspectOpening(a, language),
      formatAspectBody(a, language, plan[a.tag]),
    ]),
    [format.layout.endsWith("reasoning") ? `${reasoning}\n` : "", { tag: THINK.close }, `\n${answer}`],
  ];
}

export function joinSegments(segments: readonly Segment[]): string {
  return segments.map((segment) => (typeof segment === "string" ? segment : segment.tag)).join("");
}

/** For text in which tags are not tokens of their own. Tags contain no regex metacharacters. */
export function splitByTags(text: string, tags: readonly string[]): Segment[] {
  if (tags.length === 0) return [text];
  return text.split(new RegExp(`(${tags.join("|")})`)).map((part, i) => (i % 2 ? { tag: part } : part));
}

/** Reads the sections that are present, even in a malformed response. A misplaced tag is treated as text. */
function readSections(
  segments: readonly Segment[],
  aspects: readonly Aspect[],
): ResponseSections & { unclosed: boolean } {
  const plan = new Map<Aspect, string>();
  let reasoning = "";
  let answer = "";
  let section: "start" | "think" | Aspect | "answer" = "start";
  for (const segment of segments) {
    const tag = typeof segment === "string" ? undefined : segment.tag;
    const text = joinSegments([segment]);
    const openedAspect = aspects.find((aspect) => tag === getOpeningTag(aspect) && !plan.has(aspect));
    if (section === "answer") answer += text;
    else if (section === "start") {
      if (tag === THINK.open) section = "think";
      else if (text.trim()) {
        section = "answer";
        answer = text;
      }
    } else if (tag === THINK.close) section = "answer";
    else if (section !== "think") {
      if (tag === getClosingTag(section)) section = "think";
      else plan.set(section, plan.get(section) + text);
    } else if (openedAspect) {
      // The authors' data has a fixed sentence before the plan.
      if (plan.size === 0) reasoning = "";
      plan.set(openedAspect, "");
      section = openedAspect;
    } else reasoning += text;
  }
  return {
    plan: Object.fromEntries([...plan].map(([aspect, text]) => [aspect.tag, removeLabel(text, aspect)])),
    reasoning: reasoning.trim(),
    answer: answer.trim(),
    unclosed: section !== "answer" && section !== "start",
  };
}

export function removeLabel(text: string, { label, chineseLabel }: Aspect): string {
  const trimmed = text.trim();
  const prefix = [label, chineseLabel].find((candidate) => candidate && trimmed.startsWith(candidate));
  return trimmed.slice(prefix?.length ?? 0).trim();
}

/** Splits a stored response, with or without a think block. Undefined if the block is never closed. */
export function parseStoredResponse(text: string, aspects: readonly Aspect[]): ResponseSections | undefined {
  const { unclosed, ...sections } = readSections(splitByTags(text, listTags({ layout: "plan", aspects })), aspects);
  return unclosed ? undefined : sections;
}

/** Well formed means: it opens with the format's tags, has each once and in order, and has an answer. */
export function parseDraft(segments: readonly Segment[], format: Format, isTruncated: boolean): Draft {
  const aspects = getPlannedAspects(format);
  const { unclosed, ...sections } = readSections(segments, aspects);
  const [open, close, ...planTags] = listTags(format);
  const expected = open ? [open, ...planTags, close] : [];
  const actual = segments.flatMap((segment) => (typeof segment === "string" ? [] : [segment.tag]));

  function findFormatError(): string | undefined {
    if (unclosed && isTruncated) return `cut off before ${THINK.close}`;
    for (let i = 0; i < Math.max(actual.length, expected.length); i++) {
      if (actual[i] !== expected[i]) return actual[i] ? `${actual[i]} is out of place` : `${expected[i]} is missing`;
    }
    if (open && !joinSegments(segments).trimStart().startsWith(open)) return `text before ${open}`;
    const emptyAspect = aspects.find(({ tag }) => !sections.plan[tag]);
    if (emptyAspect) return `${getOpeningTag(emptyAspect)} is empty`;
    return sections.answer ? undefined : "no answer";
  }
  const reason = findFormatError();
  return { ...sections, ...(reason && { problem: reason }), cut: isTruncated };
}
