// A reasoning model's own think block, which is never part of its answer.
import { type Draft, THINK } from "./format.ts";

export interface SplitReply {
  reasoning: string;
  answer: string;
  /** The reply ends inside a think block. */
  unclosed: boolean;
}

const THINK_PREFILL = /<think>\s*$/;
const TAG = /<\/?think>/g;
/** A block opens a reply, or follows a complete sentence or line. After a colon, it is a quotation. */
const BLOCK_PREFIX = /(?:[.!?。！？]|[^:：\s][ \t\r]*\n)\s*$/u;
/** The middle of a sentence, or an opening quotation mark. */
const MENTION_PREFIX = /(?:[\p{L}\p{N},] |`|(?:^|\s)["'(]|[“‘「『（])$/u;
/** Punctuation with which neither reasoning nor an answer starts. */
const MENTION_SUFFIX = /^(?:[,;:!?)，。、；：！？）」』”]|\.(?![.\w]))/u;
/** What follows a closing tag that is markup, even in the middle of a sentence. */
const ANSWER_START = /^(?:[ \t]*\r?\n| ?\p{Lu})/u;

/** The `<think>` and whitespace with which a rendered prompt opens a think block; "" if it opens none. */
export function findThinkPrefill(prompt: string): string {
  return prompt.match(THINK_PREFILL)?.[0] ?? "";
}

export function removeThinkPrefill(prompt: string): string {
  return prompt.replace(THINK_PREFILL, "");
}

/**
 * Separates think blocks from the answer. A closing tag without an opening tag ends a block that the chat template
 * opened. If the caller knows that the template opened one, it passes that `prefill`.
 */
export function splitThinkBlock(reply: string, prefill = ""): SplitReply {
  const text = prefill + reply;
  // A stream may end inside the opening tag.
  const start = text.trimStart();
  if (start && THINK.open.startsWith(start)) return { reasoning: "", answer: "", unclosed: true };

  let reasoning = "";
  let answer = "";
  let isInBlock = false;
  let isOpeningMentioned = false;
  let offset = 0;
  for (const { 0: tag, index } of text.matchAll(TAG)) {
    const segment = text.slice(offset, index);
    offset = index + tag.length;
    if (isInBlock) {
      reasoning += segment;
      isInBlock = tag === THINK.open;
      continue;
    }
    answer += segment;
    const suffix = text.slice(offset);
    if (tag === THINK.open && opensBlock(answer, suffix)) {
      isInBlock = true;
    } else if (tag === THINK.close && !isOpeningMentioned && closesBlock(answer, suffix)) {
      reasoning += answer;
      answer = "";
    } else {
      answer += tag;
      isOpeningMentioned = tag === THINK.open;
    }
  }
  if (isInBlock) reasoning += text.slice(offset);
  else answer += text.slice(offset);
  return { reasoning: reasoning.trim(), answer: answer === text ? text : answer.trimStart(), unclosed: isInBlock };
}

/** Whether the first tag of `text` is a closing tag that ends a block, which a chat template must have opened. */
export function startsInsideThinkBlock(text: string): boolean {
  const offset = text.search(TAG);
  if (offset < 0 || !text.startsWith(THINK.close, offset)) return false;
  return closesBlock(text.slice(0, offset), text.slice(offset + THINK.close.length));
}

/** Whether an opening tag between `prefix` and `suffix` is markup, and not a mention. */
function opensBlock(prefix: string, suffix: string): boolean {
  if (!prefix.trim()) return true;
  return BLOCK_PREFIX.test(prefix.slice(-32)) && !MENTION_SUFFIX.test(suffix) && !hasOddCount(prefix, "```");
}

/** The same for a closing tag that has no opening tag. Reasoning may leave a code span unclosed. */
function closesBlock(prefix: string, suffix: string): boolean {
  const isInFence = hasOddCount(prefix, "```") && hasOddCount(suffix, "```");
  const lineParts = [prefix.slice(prefix.lastIndexOf("\n") + 1), suffix.split("\n", 1)[0]];
  if (isInFence || lineParts.every((part) => hasOddCount(part, "`")) || MENTION_SUFFIX.test(suffix)) return false;
  return ANSWER_START.test(suffix) || !MENTION_PREFIX.test(prefix.slice(-4));
}

function hasOddCount(text: string, delimiter: string): boolean {
  return text.split(delimiter).length % 2 === 0;
}

/** The draft of a model that writes no plan, but may think before it answers. */
export function parseUnplannedReply(reply: string, cut: boolean, prefill = ""): Draft {
  const { reasoning, answer, unclosed } = splitThinkBlock(reply, prefill);
  const draft: Draft = { plan: {}, reasoning, answer: answer.trim(), cut };
  if (unclosed) return { ...draft, problem: cut ? `cut off before ${THINK.close}` : `${THINK.close} is missing` };
  return draft.answer ? draft : { ...draft, problem: "no answer" };
}
