// Preference pairs whose `chosen` and `rejected` texts both start with the prompt, as TRL accepts them.
import { normalizeColumnName } from "./columns.ts";
import type { Fields } from "./rows.ts";

/** Where a prompt may end, most likely first. Two answers often share their first words too. */
const BOUNDARIES = [/\n/g, /[.!?:]["”]?\s|[。！？：]/g, /\s/g];
const METADATA_COLUMN = /(source|dataset|subset|split|category|genre|domain|language|license|model|date)$/;

/** Undefined if there is no `rejected` text, if the two share no complete word, or if another column may be the prompt. */
export function splitSharedPrompt(record: Fields, chosen: unknown): { prompt: string; reply: string } | undefined {
  const rejected = Object.entries(record).find(([name]) => normalizeColumnName(name) === "rejected")?.[1];
  if (typeof chosen !== "string" || typeof rejected !== "string") return undefined;
  const isProse = (value: unknown): boolean => typeof value === "string" && /\S\s+\S|\p{Script=Han}/u.test(value);
  const mayBePrompt = ([name, value]: [string, unknown]): boolean =>
    value !== chosen && value !== rejected && isProse(value) && !METADATA_COLUMN.test(normalizeColumnName(name));
  if (Object.entries(record).some(mayBePrompt)) return undefined;

  let sharedLength = 0;
  while (sharedLength < chosen.length && chosen[sharedLength] === rejected[sharedLength]) sharedLength++;
  const prefix = chosen.slice(0, sharedLength);
  for (const boundary of BOUNDARIES) {
    const match = [...prefix.matchAll(boundary)].at(-1);
    const offset = match ? match.index + match[0].length : 0;
    if (prefix.slice(0, offset).trim()) return { prompt: chosen.slice(0, offset), reply: chosen.slice(offset) };
  }
  return undefined;
}
