// WritingPrompts was published with its forum's tags, and split into Penn Treebank tokens.

const TAGS = "WP|SP|EU|CW|TT|IP|MP|RF|PM|PI|OT|FF|CC|CS";
const TAG = `[[({] ?(?:${TAGS}) ?[\\])}]`;
const OUTER_TAGS = new RegExp(`^(?:${TAG} ?)+[-:]? ?| ?${TAG}$`, "gi");
const SPACED_TAG = new RegExp(`^\\[ (?:${TAGS}) \\]`, "i");
const TOKENIZED_TEXT = /<newline>|\w n't\b|(^|\s)`` /;

/** Applied in order. None changes a letter or a digit. */
const DETOKENIZATION_RULES: [RegExp, string][] = [
  [/ ?<newline> ?/g, "\n"],
  [/(?<!`)``(?!`) ?/g, '"'],
  [/(?<=^|\s)` /g, "'"],
  [/ ?''/g, '"'],
  [/(?<=\w) (n['’]t|['’](?:s|m|d|re|ve|ll))\b/gi, "$1"],
  [/(?<=\w) ’ (s|t|m|d|re|ve|ll)\b/gi, "’$1"],
  [/\b(gon|wan) na\b/gi, "$1na"],
  [/\b(got) ta\b/gi, "$1ta"],
  [/ ([.,;:!?%)\]}”…]|'(?=\s|$))/g, "$1"],
  [/([([{“]|\$(?= \d)) /g, "$1"],
  [/(?<=-) (?=-)/g, ""],
];

export function restoreSpacing(text: string): string {
  let result = text;
  for (const [pattern, replacement] of DETOKENIZATION_RULES) result = result.replace(pattern, replacement);
  return result.trim();
}

/**
 * Returns the detokenized prompt and story, or undefined for a row of another data set.
 * A row without this data set's columns (`hasStoryColumn`) is detected only by a tag such as "[ WP ]".
 */
export function restoreWritingPrompt(prompt: string, story: string, hasStoryColumn: boolean): string[] | undefined {
  const isTokenized =
    SPACED_TAG.test(prompt) || (hasStoryColumn && (TOKENIZED_TEXT.test(story) || TOKENIZED_TEXT.test(prompt)));
  if (isTokenized) return [prompt.replace(OUTER_TAGS, ""), story].map(restoreSpacing);
  return /^\[WP\]/i.test(prompt) ? [prompt.replace(OUTER_TAGS, ""), story] : undefined;
}
