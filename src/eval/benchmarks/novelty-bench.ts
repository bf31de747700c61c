// NoveltyBench v1.0 (Zhang et al. 2025): how many of ten answers differ, and their utility, discounted by position.

import { z } from "zod";
import { extractAnswer, selectAnswers } from "../../method/answers.ts";
import type { Prompt } from "../../method/prompt.ts";
import { identifyModel } from "../../registry/weights-identity.ts";
import { withShortAnswerRule } from "../../scoring/equivalence/equivalence.ts";
import { omitDevices } from "../../scoring/settings.ts";
import type { Equivalence } from "../../scoring/types.ts";
import { FormatError } from "../../util/errors.ts";
import { sum } from "../../util/numbers.ts";
import type { EvaluationContext } from "../harness/context.ts";
import { partitionAnswers } from "../harness/group-metrics.ts";
import { type Benchmark, type Entry, idSchema, readMergedRows, readRows } from "./benchmark.ts";
import { locateFile } from "./repository.ts";

const REPOSITORY = {
  name: "novelty-bench/novelty-bench",
  commit: "5b22b53dedd4ec37e1d30a5dbeb2ea6beaa752ca",
  files: {
    curated: ["data/curated.jsonl", "a83cbd794a1b11794464dcd9604357ea3d06cb30"],
    wildchat: ["data/wildchat-1k.jsonl", "c70993718a33628ec860b4c273a5a7b5dab09072"],
  },
} as const;

const SAMPLE_COUNT = 10;
/** The benchmark calls it "patience". */
const DISCOUNT_FACTOR = 0.8;
const REWARD_MODEL = "Skywork-Reward-Gemma-2-27B-v0.2";
/** On that reward model's scale. An answer scores 1, plus 1 for each threshold that its reward exceeds. */
const THRESHOLDS = [-7.71875, -6.28125, -6, -5.71875, -5.5, -5, -4.375, -3.4375, -2.046875];

const rowSchema = z
  .object({
    id: idSchema,
    model: z.string().optional(),
    prompt: z.string().optional(),
    generations: z.array(z.string()).min(1).optional(),
    partition: z.array(z.int().min(0)).min(1).optional(),
    partition_scores: z.array(z.number()).optional(),
  })
  .refine(({ generations, partition }) => generations || partition, "expected generations or partition")
  .refine(
    ({ generations, partition }) => !generations || !partition || generations.length === partition.length,
    "partition must have a class for each generation",
  )
  .refine(
    ({ partition, partition_scores: scores }) => !scores || scores.length === new Set(partition).size,
    "partition_scores must have a score for each class",
  );

interface NoveltyEntry extends Entry {
  generations?: string[];
  partition?: number[];
  /** The score of each class's first answer, in order of appearance. */
  classScores?: number[];
}

export const quantizeReward = (reward: number): number =>
  1 + THRESHOLDS.filter((threshold) => threshold < reward).length;

/** Only the first answer of each class scores. */
export function computeUtility(
  partition: readonly number[],
  classScores: readonly number[],
): { scores: number[]; utility: number } {
  let classIndex = 0;
  const scores = partition.map((label, i) => (partition.indexOf(label) === i ? classScores[classIndex++] : 0));
  const weights = scores.map((_, i) => DISCOUNT_FACTOR ** i);
  return { scores, utility: sum(scores.map((score, i) => score * weights[i])) / sum(weights) };
}

class UndecidedPairError extends Error {}

async function openEquivalence(
  context: Pick<EvaluationContext, "settings" | "registry" | "report">,
): Promise<Equivalence> {
  const officialSettings = { type: "classifier" } as const;
  const settings = context.settings.equivalence ?? officialSettings;
  const equivalence = await context.registry.openEquivalence(settings, (reason) => {
    throw new UndecidedPairError(reason);
  });
  context.report.setup.equivalence = equivalence.name;
  if (JSON.stringify(omitDevices(settings)) !== JSON.stringify(officialSettings)) {
    context.report.caveats.add(`Answers are told apart by ${equivalence.name}, not by the benchmark's classifier.`);
  }
  return equivalence;
}

/** The returned function gives each answer's class, or undefined if a judge could not decide a pair. */
function createPartitioner(
  context: EvaluationContext,
): (prompt: Prompt, answers: string[]) => Promise<number[] | undefined> {
  const { registry, cache, report, signal } = context;
  const settings = context.settings.equivalence;
  const role = settings?.type === "judge" ? "chat" : "embedder";
  let weightsIdPromise: Promise<string | undefined> | undefined;
  // The model is opened only for a pair that the short-answer rule leaves undecided.
  const areEquivalent: Equivalence["areEquivalent"] = async (prompt, pairs, signal) => {
    const equivalence = await openEquivalence(context);
    if (settings?.model) weightsIdPromise ??= identifyModel(registry, settings.model, role);
    const weightsId = await weightsIdPromise;
    const key = ["same, complete texts", equivalence.name, prompt, pairs, ...(weightsId ? [weightsId] : [])];
    return cache.getOrCompute(key, () => equivalence.areEquivalent(prompt, pairs, signal));
  };
  const cachedEquivalence = withShortAnswerRule({ name: "", areEquivalent, close: async () => {} });
  return async (prompt, answers) => {
    try {
      return report.recordJudgment(await partitionAnswers(cachedEquivalence, { prompt, answers }, signal));
    } catch (error) {
      if (error instanceof UndecidedPairError) return report.recordJudgment<number[]>(undefined, error.message);
      throw error;
    }
  };
}

export const noveltyBench: Benchmark<NoveltyEntry> = {
  leaderboard: { promptCount: 1100 },
  sampling: { temperature: 1, maxTokens: 512 },
  // The benchmark's temperature, with a token limit that allows a plan before the answer.
  paperSampling: { temperature: 1, maxTokens: 4096 },

  async listQuestions(context) {
    const { subset } = context.settings;
    const rows = [];
    for (const part of subset ? [subset] : (["curated", "wildchat"] as const)) {
      const file = await locateFile(context, REPOSITORY, part);
      rows.push(...(await readRows(file, z.object({ id: idSchema, prompt: z.string() }), context.signal)));
    }
    await openEquivalence(context);
    return rows.map(({ id, prompt }) => ({ id, prompt: { instruction: prompt } }));
  },

  async generateEntry({ id, prompt }, generateDrafts) {
    const drafts = await generateDrafts(prompt);
    const firstDrafts = drafts.slice(0, SAMPLE_COUNT);
    // Malformed drafts all become the empty answer, so that they do not count as distinct.
    const generations = firstDrafts.map(({ answer = "", problem }) => (problem ? "" : answer));
    const isComplete = firstDrafts.every(({ answer }) => answer !== undefined);
    return { id, prompt, answers: selectAnswers(drafts), generations: isComplete ? generations : undefined };
  },

  async read(context, files) {
    const rows = await readMergedRows(context, files, rowSchema, ({ id }) => id);
    if (context.settings.quality && rows.some(({ prompt, generations }) => !prompt || !generations)) {
      throw new FormatError("A scorer needs the prompt and the generations of every row");
    }
    return rows.map(({ id, prompt, generations, partition, partition_scores: classScores }) => ({
      id,
      prompt: prompt === undefined ? undefined : { instruction: prompt },
      answers: selectAnswers(generations ?? []),
      generations: generations?.map(extractAnswer),
      partition,
      classScores,
    }));
  },

  async score(context, entries) {
    const { settings, report, scoreQuality } = context;
    const getPartition = createPartitioner(context);
    const rows = await context.mapPrompts("Judging", entries, async (entry) => {
      const { id, prompt, generations } = entry;
      let { partition, classScores } = entry;
      if (generations && (settings.equivalence || !partition)) {
        partition = await getPartition(prompt ?? { instruction: "" }, generations);
        classScores = undefined;
      }
      const row = { id, prompt: prompt?.instruction, model: report.model, generations, partition };
      if (!partition) return { row, values: {} };
      const labels = partition;
      if (labels.length !== SAMPLE_COUNT)
        report.caveats.add(`The leaderboard takes ${SAMPLE_COUNT} samples of each prompt.`);
      if (scoreQuality && prompt && generations) {
        const representatives = generations.filter((_, i) => labels.indexOf(labels[i]) === i);
        const rewards = await scoreQuality(prompt, representatives);
        classScores = rewards.every((reward) => reward !== undefined) ? rewards.map(quantizeReward) : undefined;
      }
      const distinct = new Set(labels).size;
      if (!classScores) return { row: { ...row, distinct }, values: { distinct } };
      const { scores, utility } = computeUtility(labels, classScores);
      const scoredRow = { ...row, distinct, generation_scores: scores, partition_scores: classScores, utility };
      return { row: scoredRow, values: { distinct, utility } };
    });
    if (scoreQuality && !report.setup.scorer.includes(REWARD_MODEL)) {
      report.caveats.add(`Utility's thresholds are on the scale of ${REWARD_MODEL}, not of ${report.setup.scorer}.`);
    }
    return {
      perPrompt: rows.map(({ row, values }) => ({ id: row.id, values: values as Record<string, number> })),
      files: { "scores.jsonl": rows.flatMap(({ row }) => (row.generations || row.partition ? row : [])) },
    };
  },
};
