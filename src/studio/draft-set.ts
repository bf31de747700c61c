import { computeTrainingDiversity, findRepeats, selectAnswers } from "../pipeline/internal.ts";
import type { DraftSet, DraftView } from "./protocol.ts";

/** Adds the shared phrases and the diversity metrics to one prompt's finished drafts. */
export function createDraftSet(drafts: readonly DraftView[]): DraftSet {
  const repeats = findRepeats(drafts.map(({ answer }) => answer));
  const answers = selectAnswers(drafts);
  return {
    drafts: drafts.map((draft, i) => ({ ...draft, repeats: repeats[i] })),
    measures: answers.length > 1 ? computeTrainingDiversity(answers) : undefined,
  };
}
