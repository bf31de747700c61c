// Formats the results of the data commands.
import type { BuildResult, FilterResult, Inspection, TeacherEstimate } from "../../index.ts";
import { formatRelativePath, formatTable, indentContinuation } from "../text.ts";

const INSPECT_LIMITS = { rowCount: 3, skippedRowCount: 10, fieldLength: 300 };

const formatCount = (value: number): string => value.toLocaleString("en");

export function formatInspection(report: Inspection, limit?: number): string {
  const { counts, languages, layout } = report;
  const formatField = (name: string, text: string): string =>
    `  ${`${name}:`.padEnd(13)}${indentContinuation(text, " ".repeat(15))}`;
  const truncateText = (text: string): string =>
    text.length > INSPECT_LIMITS.fieldLength ? `${text.slice(0, INSPECT_LIMITS.fieldLength)}…` : text;
  const rows = report.rows
    .slice(0, limit ?? INSPECT_LIMITS.rowCount)
    .map(({ file, line, tokens, history = [], plan = {}, ...row }) => {
      const { system, instruction, reasoning, answer } = row;
      const turns = history.map(({ role, content }) => [role, content]);
      const parts = [
        ["system", system],
        ...turns,
        ["instruction", instruction],
        ...Object.entries(plan),
        ["reasoning", reasoning],
        ["answer", answer],
      ];
      const lines = parts.flatMap(([name = "", text]) => (text ? formatField(name, truncateText(text)) : []));
      if (tokens) {
        const { prompt, trained } = tokens;
        lines.push(formatField("not trained", `${prompt.ids.length} tokens\n${prompt.text}`));
        const trainedText = trained && `${trained.ids.length} tokens\n${trained.text}`;
        lines.push(formatField("trained", trainedText || `nothing: the row lacks a part of the layout ${layout}`));
      }
      return [`${file}:${line}`, ...lines].join("\n");
    });
  const files = report.files.map(({ file, shape, columns }) => {
    const mapping = Object.entries(columns).map(([name, part]) => `${name} → ${part}`);
    return `${file} (${shape ?? "no usable row"}): ${mapping.join(", ")}`;
  });
  const lengths = Object.entries(report.lengths).map(([part, values]) => [
    part,
    ...Object.values(values).map(formatCount),
  ]);
  const skipped = report.skipped
    .slice(0, limit ?? INSPECT_LIMITS.skippedRowCount)
    .map(({ file, line, reason }) => `  ${file}:${line}: ${reason}`);
  return [
    ...rows,
    [...files, ...report.notes].join("\n"),
    [
      `${formatCount(counts.rows)} rows: ${formatCount(counts.withAnswer)} with an answer, ${formatCount(counts.withReasoning)} with reasoning, ${formatCount(counts.withPlan)} with a plan.`,
      `${formatCount(languages.zh)} in Chinese, ${formatCount(languages.en)} in English or another language.`,
      ...(layout ? [`Tokens are shown for the layout ${layout}.`] : []),
    ].join("\n"),
    lengths.length > 0 && formatTable([["Words", "Min", "Median", "Mean", "95%", "Max"], ...lengths]),
    counts.skipped > 0 && [`${formatCount(counts.skipped)} skipped:`, ...skipped].join("\n"),
  ]
    .filter(Boolean)
    .join("\n\n");
}

function formatCost({ promptTokens, completionTokens, cost }: Omit<TeacherEstimate, "rows">): string {
  const price = cost === undefined ? "" : `, costing ${cost.toFixed(2)}`;
  return `${formatCount(promptTokens)} prompt and ${formatCount(completionTokens)} reply tokens${price}`;
}

export function formatEstimate(estimate: TeacherEstimate): string {
  const { rows, calls } = estimate;
  if (calls === 0) return `${formatCount(rows)} rows, and no calls to the teacher.`;
  return `${formatCount(rows)} rows need ${formatCount(calls)} calls to the teacher: roughly ${formatCost(estimate)}.\nRetries add to that, and replies that are already stored cost nothing.`;
}

const DROP_CAUSE_LABELS = {
  unusable: "unreadable or without an answer to train on",
  copies: "copies",
  evaluation: "overlapping the evaluation set",
  rejected: "whose teacher replies failed the checks",
  unanswered: "without a reply from the teacher (the same command tries them again)",
};

export function formatBuildResult({ file, rows, setAside, setAsideFile, usage }: BuildResult): string {
  const causes = Object.entries(DROP_CAUSE_LABELS).flatMap(([cause, text]) => {
    const rowCount = setAside[cause as keyof typeof DROP_CAUSE_LABELS];
    return rowCount > 0 ? `  ${formatCount(rowCount)} ${text}` : [];
  });
  return [
    `${formatCount(rows)} rows are in ${formatRelativePath(file)}. To train on them, give that file as sft.data.`,
    ...(causes.length > 0 ? [`Set aside, and listed in ${formatRelativePath(setAsideFile)}:`, ...causes] : []),
    `The teacher answered ${formatCount(usage.calls)} calls (${formatCost(usage)}); ${formatCount(usage.cachedCalls)} stored replies were used.`,
  ].join("\n");
}

export function formatFilterResult({ file, prompts, kept, meanScore }: FilterResult): string {
  return `${formatCount(kept)} of ${formatCount(prompts)} prompts have no answer as good as the mean score, ${meanScore.toPrecision(3)}.\nThey are in ${formatRelativePath(file)}. To train on them, give that file as rl.prompts.`;
}
