// The text that every scorer, metric and reward receives, whichever model, server or file produced it.
import { splitThinkBlock } from "./think-block.ts";

export interface RawDraft {
  answer?: string;
  /** Set if the draft is malformed. */
  problem?: string;
}

/** Removes a model's think block, and converts to Unicode NFC. Returns "" if the block is never closed. */
export function extractAnswer(response: string): string {
  return removeThinkBlock(response).toWellFormed().normalize("NFC");
}

function removeThinkBlock(response: string): string {
  // Only a stream ends inside a tag, so a complete answer such as "<" is text.
  if (!response.includes("think>")) return response;
  const { answer } = splitThinkBlock(response);
  if (answer === response) return response;
  return (answer.match(/^<answer>(.*)<\/answer>\s*$/s)?.[1] ?? answer).trim();
}

/** Applies `extractAnswer` to a draft, which is malformed if no answer remains. */
export function normalizeDraft<Draft extends RawDraft>(draft: Draft): Draft & RawDraft {
  const answer = draft.answer && extractAnswer(draft.answer);
  return draft.problem || answer?.trim() ? { ...draft, answer } : { ...draft, answer, problem: "the answer is empty" };
}

/** The answers over which diversity is measured. A malformed draft differs from all others, so it is left out. */
export function selectAnswers(drafts: readonly (string | RawDraft)[]): string[] {
  return drafts
    .map((draft) => normalizeDraft<RawDraft>(typeof draft === "string" ? { answer: draft } : draft))
    .flatMap(({ answer, problem }) => (problem || !answer ? [] : answer.trim()));
}
