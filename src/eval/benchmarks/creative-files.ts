// Creative Writing v3's files, and its format for runs.

import { z } from "zod";
import { extractAnswer } from "../../method/answers.ts";
import { readJson } from "../../util/files.ts";

export const REPOSITORY = {
  name: "EQ-bench/creative-writing-bench",
  commit: "e7ab00917c96aeae577e3eeea15eba882be9d5e0",
  files: {
    prompts: ["data/creative_writing_prompts_v3.json", "9c98700535fc1ca76f20e1415c75f01ceefb7d51"],
    rubric: ["data/creative_writing_judging_prompt.txt", "5025a3a2d630b639a3e2e084411a8fdc02c14689"],
    criteria: ["data/creative_writing_criteria.txt", "dae0130eb63edd98562df6ce9e1f58a110f32104"],
    negative: ["data/negative_criteria.txt", "11198d0686eb7cf6f673dd3ea4c09c49db169cdc"],
    pairwise: ["data/pairwise_prompt.txt", "52c1137cdce667d329cd649a1852ba2e01f09ad2"],
  },
} as const;

export const RUNS_FILE = "creative_bench_runs.json";

export interface CreativeResponse {
  id: string;
  iteration: string;
  /** The prompt with its <SEED> placeholder, as the judge receives it. */
  basePrompt: string;
  modifier: string;
  /** Absent if generation failed. */
  text?: string;
  scores?: Record<string, number>;
  reply?: string;
}

export interface CreativeRun {
  model: string;
  judge?: string;
  responses: CreativeResponse[];
}

const resultSchema = z.object({
  model_response: z.string().nullish(),
  judge_scores: z.record(z.string(), z.number()).nullish(),
  raw_judge_text: z.string().nullish(),
});
const taskSchema = z.object({
  base_prompt: z.string().default(""),
  results_by_modifier: z.record(z.string(), resultSchema),
});
const runSchema = z.object({
  test_model: z.string(),
  judge_model: z.string().nullish(),
  /** By iteration, then prompt. */
  creative_tasks: z.record(z.string(), z.record(z.string(), taskSchema)),
});

/** If a model has several runs in the file, only the last is returned. */
export async function readRuns(file: string): Promise<CreativeRun[]> {
  const runs = Object.values(await readJson(file, z.record(z.string(), runSchema))).map((run): CreativeRun => {
    const responses = Object.entries(run.creative_tasks).flatMap(([iteration, tasks]) =>
      Object.entries(tasks).flatMap(([id, task]) =>
        Object.entries(task.results_by_modifier).map(([modifier, result]) => ({
          id,
          iteration,
          basePrompt: task.base_prompt,
          modifier,
          text: typeof result.model_response === "string" ? extractAnswer(result.model_response) : undefined,
          scores: result.judge_scores ?? undefined,
          reply: result.raw_judge_text ?? undefined,
        })),
      ),
    );
    return { model: run.test_model, judge: run.judge_model ?? undefined, responses };
  });
  return [...new Map(runs.map((run) => [run.model, run])).values()];
}

export function groupByIteration(responses: readonly CreativeResponse[]): Map<string, CreativeResponse[]> {
  return Map.groupBy(responses, ({ iteration }) => iteration);
}

export function serializeRun({ model, judge, responses }: CreativeRun): unknown {
  const names = { test_model: model, judge_model: judge };
  const serializeTask = ({
    id,
    iteration,
    basePrompt,
    modifier,
    text,
    scores = {},
    reply,
  }: CreativeResponse): unknown => ({
    ...names,
    prompt_id: id,
    base_prompt: basePrompt,
    seed_modifiers: [modifier],
    iteration_index: Number(iteration),
    status: "judged",
    results_by_modifier: {
      [modifier]: {
        model_response: text,
        generation_failed: text === undefined,
        judge_scores: scores,
        raw_judge_text: reply,
      },
    },
  });
  const iterations = [...groupByIteration(responses)].map(([iteration, group]) => [
    iteration,
    Object.fromEntries(group.map((response) => [response.id, serializeTask(response)])),
  ]);
  return { [model]: { ...names, status: "completed", creative_tasks: Object.fromEntries(iterations) } };
}
