// One evaluation's settings: an item of a config's `eval` list, and the options of `evaluate`.
import { z } from "zod";
import { dataSourceSchema } from "../../data/records/source.ts";
import { equivalenceSchema, modelSchema, scorerSchema } from "../../scoring/settings.ts";

const BENCHMARK_NAMES = ["writing-bench", "creative-writing", "arena-hard", "novelty-bench", "custom"] as const;

const countSchema = z.int().positive();
const textSchema = z.string().min(1);

export const evalSchema = z.strictObject({
  benchmark: z.enum(BENCHMARK_NAMES),
  /** The result directory's name. Default: the benchmark's name. */
  name: z
    .string()
    .regex(/^\w[\w-]*$/, "expected letters, digits, - and _")
    .optional(),
  /** A local clone of the benchmark's repository, used instead of downloading. */
  path: textSchema.optional(),
  /** The custom benchmark's prompts. */
  prompts: dataSourceSchema.optional(),
  rubric: textSchema.optional(),
  /** The NoveltyBench subset. Default: both. */
  subset: z.enum(["curated", "wildchat"]).optional(),
  /** Creative Writing's opponents: evaluated runs, or files in its format. */
  opponents: z.array(textSchema).default([]),
  /** The number of prompts, evenly spaced over the benchmark. */
  limit: countSchema.optional(),
  samples: countSchema.max(1024).default(16),
  seed: z.int().default(0),
  /** The source of the default sampling settings. */
  protocol: z.enum(["paper", "benchmark"]).default("paper"),
  temperature: z.number().min(0).optional(),
  topP: z.number().gt(0).max(1).optional(),
  maxTokens: countSchema.optional(),
  judge: modelSchema.optional(),
  /** The token limit of one judgment. Default: the benchmark's. */
  judgeTokens: countSchema.optional(),
  /** For the custom benchmark's score and NoveltyBench's utility. */
  quality: scorerSchema.optional(),
  /** `false` disables Emb. */
  embedder: z.union([modelSchema, z.literal(false)]).optional(),
  equivalence: equivalenceSchema.optional(),
});

export type EvalSettings = z.output<typeof evalSchema>;
export type EvalInput = z.input<typeof evalSchema>;

/** The benchmarks that use each benchmark-specific setting. */
const BENCHMARKS_BY_SETTING: Partial<Record<keyof EvalSettings, readonly string[]>> = {
  path: BENCHMARK_NAMES.filter((name) => name !== "custom"),
  prompts: ["custom"],
  rubric: ["custom"],
  subset: ["novelty-bench"],
  opponents: ["creative-writing"],
  judge: BENCHMARK_NAMES.filter((name) => name !== "novelty-bench"),
  quality: ["novelty-bench", "custom"],
};

/** Describes a missing or unused setting. `generatesAnswers` is false when the answers come from files. */
export function findSettingsError(settings: EvalSettings, generatesAnswers: boolean): string | undefined {
  const { benchmark, judge, quality, prompts, rubric, opponents } = settings;
  const values = { ...settings, opponents: opponents[0] } as Record<string, unknown>;
  const unusedSetting = Object.entries(BENCHMARKS_BY_SETTING).find(
    ([key, benchmarks]) => values[key] && !benchmarks.includes(benchmark),
  );
  if (unusedSetting) return `${benchmark} does not use ${unusedSetting[0]}`;
  if (judge && quality) return "give a judge or a quality scorer, not both";
  if (!judge && (rubric || opponents.length > 0)) return `${rubric ? "a rubric needs" : "opponents need"} a judge`;
  if (!generatesAnswers) return undefined;
  if (benchmark === "custom") return prompts ? undefined : "the custom benchmark needs prompts";
  return judge || benchmark === "novelty-bench" ? undefined : `${benchmark} needs a judge`;
}

export const evalStageSchema = z.array(evalSchema).superRefine((list, context) => {
  const names = list.map(({ name, benchmark }) => name ?? benchmark);
  for (const [i, settings] of list.entries()) {
    const duplicateNameError = names.indexOf(names[i]) < i ? `a second ${names[i]} needs a name of its own` : undefined;
    const message = findSettingsError(settings, true) ?? duplicateNameError;
    if (message) context.addIssue({ code: "custom", path: [i], message });
  }
});
