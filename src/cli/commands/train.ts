import type { Command } from "@commander-js/extra-typings";
import type { CheckResult, DryRun, Estimate, RunResult } from "../../index.ts";
import { runJob } from "../job.ts";
import { formatExamples, JSON_OPTION } from "../options.ts";
import { formatBytes, formatDuration, formatRelativePath, formatTable, indentContinuation } from "../text.ts";
import { formatEvaluation } from "./eval-text.ts";

const DESCRIPTIONS = {
  run: "Run every stage of a recipe. An interrupted run resumes from its last checkpoint.",
  sft: "Run only the cold start: supervised fine-tuning on plans, reasoning and answers.",
  rl: "Run only the RL stage, after a finished cold start.",
} as const;

export function addTrainCommands(program: Command): void {
  for (const name of ["run", "sft", "rl"] as const) {
    const only = name === "run" ? undefined : name;
    program
      .command(name)
      .description(DESCRIPTIONS[name])
      .argument("<config>", "path of a YAML config, or the name of a shipped recipe such as quickstart")
      .argument("[overrides...]", "config overrides, each as key.path=value")
      .option("--dry-run", "validate the config and estimate memory and time, without training")
      .option(...JSON_OPTION)
      .addHelpText("after", formatExamples(`${name} quickstart`, `${name} my.yaml seed=1 --dry-run`))
      .action((config, overrides, flags) =>
        flags.dryRun
          ? runJob(flags, formatDryRun, (api, job) => api.dryRun({ ...job, config, overrides, only }))
          : runJob(flags, formatRunResult, (api, job) => api[name]({ ...job, config, overrides })),
      );
  }
}

function formatDryRun({ config, teacher, sft, rl, memory }: DryRun): string {
  const formatStage = (title: string, estimate?: DryRun["sft"]): string | undefined =>
    estimate &&
    `${title}: ${estimate.rows} rows, ${estimate.steps} steps${estimate.seconds ? `, roughly ${formatDuration(estimate.seconds)}` : ""}`;
  const parts = Object.entries(memory?.parts ?? {}).map(([name, size]) => `${name} ${formatBytes(size)}`);
  const lines = [
    `The recipe is valid. It trains ${config.model} into ${formatRelativePath(config.output)}.`,
    teacher &&
      `Teacher: ${teacher.calls} calls, about ${teacher.promptTokens} tokens in and ${teacher.completionTokens} out`,
    formatStage("Cold start", sft),
    formatStage("RL", rl),
    memory && `Memory: ${formatBytes(memory.peak)} at the peak (${parts.join(", ")})`,
  ];
  return lines.filter(Boolean).join("\n");
}

function formatRunResult({ output, check, evaluations = [] }: RunResult): string {
  const path = formatRelativePath(output);
  // Suggest npx only under npm: outside a clone or an install, npx would fetch this name from the registry.
  const command = process.env.npm_lifecycle_event ? "npx dpwriter" : "dpwriter";
  const nextStepHint = `The run is in ${path}. To write with it:\n  ${command} write "YOUR PROMPT" -n 4 --model ${path}`;
  const heldOutSections = check ? [`${formatHeldOutDrafts(check)}\n${formatHeldOutMetrics(check)}`] : [];
  return [...heldOutSections, ...evaluations.map(formatEvaluation), nextStepHint].join("\n\n");
}

function formatHeldOutDrafts({ drafts }: CheckResult): string {
  const groups = drafts.map(({ prompt, samples }) => {
    const sampleTexts = samples.slice(0, 4).map(({ plan, answer, problem }, i) => {
      const planSummary = Object.values(plan).slice(0, 2).join("; ");
      return `  ${i + 1}. ${indentContinuation([planSummary && `(${planSummary})`, problem ? `[broken: ${problem}]` : answer].filter(Boolean).join("\n"), "     ")}`;
    });
    return `\n${prompt.instruction}\n${sampleTexts.join("\n")}\n`;
  });
  return groups.join("");
}

const HELD_OUT_LABELS = {
  reward: "Reward",
  quality: "Quality",
  ead: "EAD",
  distinct: "Distinct-2",
  words: "Words",
  wellFormed: "Well formed, %",
};

function formatHeldOutMetrics({ measures, prompts, samples, scorer }: CheckResult): string {
  const rows = Object.entries(HELD_OUT_LABELS).map(([key, label]) => {
    const { before, after, change } = measures[key as keyof typeof HELD_OUT_LABELS];
    const formatValue = (value: number): string => (key === "wellFormed" ? 100 * value : value).toFixed(1);
    // A metric has no value where no sample was well formed or scored.
    const formatCell = ({ value, low, high }: Estimate): string =>
      Number.isFinite(value) ? `${formatValue(value)} [${formatValue(low)}, ${formatValue(high)}]` : "-";
    const direction = change.low > 0 ? "up" : change.high < 0 ? "down" : "within noise";
    return [
      label,
      formatCell(before),
      formatCell(after),
      formatCell(change),
      Number.isFinite(change.value) ? direction : "",
    ];
  });
  return [
    `${prompts} unseen prompts, ${samples} plain samples each, with 95% intervals over prompts.`,
    `Quality is ${scorer}.\n`,
    formatTable([["", "Before RL", "After RL", "Change", ""], ...rows]),
  ].join("\n");
}
