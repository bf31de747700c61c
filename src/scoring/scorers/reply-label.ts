// Finds a judge's overall result among the labelled values of its reply, which may also rate single criteria.

/** The words before a label that mark the overall result, as in "Final score:". */
const OVERALL_QUALIFIER = /(?: ?\b(?:overall|final|total|average)(?: quality)?|总体?|最终|综合)+$/i;
/** Words that do not name a criterion, as in "I give it a score:". */
const NEUTRAL_QUALIFIER = /^$|\b(a|the|my|its|so|thus|therefore)$/i;
const CLAUSE_SEPARATOR = /[\n.!?。,;{]/;
const MAX_HEADING_LENGTH = 40;

interface LabelledValue {
  kind: "overall" | "unqualified" | "criterion";
  /** The reply's text between this label and the next. */
  text: string;
}

/** Removes Markdown emphasis, quotes and brackets, and converts full-width characters. */
export function removeMarkup(reply: string): string {
  return reply
    .normalize("NFKC")
    .replace(/(?<=[a-z])_(?=[a-z])/gi, " ")
    .replace(/[*_`"[\]]/g, "")
    .replace(/ +/g, " ");
}

/**
 * Parses the text after the `label` of the overall result, in a reply without markup. In order of precedence, that is:
 * 1. a label on the last line, where the judge is asked to put it, unless it follows a criterion's name or heading;
 * 2. the labels qualified as overall;
 * 3. the unqualified labels;
 * 4. the reply's only label, if it is on the last line.
 *
 * Returns undefined if there is none, and throws if the labels of one rank have different values.
 */
export function parseOverallValue<T>(reply: string, label: RegExp, parseValue: (text: string) => T): T | undefined {
  const values = findLabelledValues(reply.trim(), label);
  const lines = reply.split("\n").filter((line) => line.trim());
  const [lastLine = "", previousLine = ""] = lines.toReversed();
  const lastLineValues = findLabelledValues(lastLine, label);
  const isUnderHeading = isHeading(previousLine) && !label.test(previousLine);
  const startsLastLine = lastLine.replace(/^[\s#>]+/, "").search(label) === 0;
  const endsReply = lastLineValues.length === 1;
  const isRequestedLine = endsReply && (lastLineValues[0].kind === "overall" || (startsLastLine && !isUnderHeading));
  const ranks = [
    isRequestedLine ? lastLineValues : [],
    values.filter(({ kind }) => kind === "overall"),
    values.filter(({ kind }) => kind === "unqualified"),
    endsReply && values.length === 1 ? values : [],
  ];
  const results = new Set(ranks.find((rank) => rank.length > 0)?.map(({ text }) => parseValue(text)));
  if (results.size > 1) throw new Error(`the reply has several overall results: ${[...results].join(", ")}`);
  return [...results][0];
}

function findLabelledValues(text: string, label: RegExp): LabelledValue[] {
  const matches = [...text.matchAll(new RegExp(label, `${label.flags}g`))];
  return matches.map((match, index) => {
    const precedingText = text.slice(matches[index - 1]?.index ?? 0, match.index);
    const qualifier = (precedingText.split(CLAUSE_SEPARATOR).at(-1) as string).replace(/^[-\s#>]+/, "").trim();
    const isOverall = OVERALL_QUALIFIER.test(qualifier) || /^(overall|总)/i.test(match[0]);
    const namesCriterion = !NEUTRAL_QUALIFIER.test(qualifier.replace(OVERALL_QUALIFIER, ""));
    return {
      kind: namesCriterion ? "criterion" : isOverall ? "overall" : "unqualified",
      text: text.slice(match.index + match[0].length, matches[index + 1]?.index),
    };
  });
}

function isHeading(line: string): boolean {
  const text = line.trim();
  return text !== "" && text.length <= MAX_HEADING_LENGTH && !/[.!?。]$/.test(text) && !/overall|final|总/i.test(text);
}
