import { existsSync } from "node:fs";
import { type Command, Option } from "@commander-js/extra-typings";
import type { EvaluateOptions } from "../../index.ts";
import { NotFoundError } from "../../util/errors.ts";
import { runJob } from "../job.ts";
import {
  appendValue,
  DEVICE_OPTION,
  EQUIVALENCE_TESTS,
  formatExamples,
  haveDifferentOrigins,
  JSON_OPTION,
  parseDeviceOption,
  parseEquivalence,
  parseModel,
  parseNumber,
} from "../options.ts";
import { addMetricValues, formatEvaluation } from "./eval-text.ts";

const PUBLIC_BENCHMARKS = ["writing-bench", "creative-writing", "arena-hard", "novelty-bench"] as const;
const PROTOCOLS = ["paper", "benchmark"] as const;
const REWARD_APIS = ["vllm", "sglang"] as const;

export function addEvalCommand(program: Command): void {
  program
    .command("eval")
    .description("Evaluate a model's quality and diversity on a benchmark.")
    .argument("<benchmark>", `${PUBLIC_BENCHMARKS.join(", ")}, a file of prompts, or "custom" with --from`)
    .option("-m, --model <model>", "model to evaluate: a run, hub id, directory, or server as URL#MODEL")
    .option("--from <file>", "score existing outputs in the benchmark's file format; repeatable", appendValue)
    .option("--path <directory>", "local copy of the benchmark's repository (default: download it)")
    .addOption(new Option("--subset <name>", "subset of NoveltyBench").choices(["curated", "wildchat"] as const))
    .option("--limit <count>", "maximum number of prompts", parseNumber)
    .option("--name <name>", "name of the result, to keep several results of one benchmark")
    .option("-o, --output <directory>", "output directory (default: the run directory, or else evals/MODEL)")
    .option(...DEVICE_OPTION)
    .option(...JSON_OPTION)
    .optionsGroup("Sampling options:")
    .option("-n, --samples <count>", "number of answers per prompt (default: 16)", parseNumber)
    .addOption(new Option("--protocol <name>", "sampling settings to follow (default: paper)").choices(PROTOCOLS))
    .option("--temperature <number>", "sampling temperature (default: the protocol's)", parseNumber)
    .option("--top-p <number>", "nucleus sampling threshold (default: the protocol's)", parseNumber)
    .option("--max-tokens <count>", "token limit of a draft, including its plan", parseNumber)
    .option("--seed <number>", "random seed (default: 0)", parseNumber)
    .optionsGroup("Scoring options:")
    .option("--judge <model>", "judge model: a run, hub id, directory, or server as URL#MODEL")
    .option("--judge-tokens <count>", "token limit of a judgment", parseNumber)
    .option("--rubric <text>", "the judge's criteria for a file of prompts, as text or a file path")
    .option("--reward-model <model>", "reward model for a file of prompts or NoveltyBench: a hub id, directory or URL")
    .addOption(
      new Option("--reward-api <api>", "API of a served reward model").choices(REWARD_APIS).default(REWARD_APIS[0]),
    )
    .option("--embedder <model>", "embedding model for the Emb metric")
    .option("--no-embedder", "skip the Emb metric")
    .option("--equivalence <test>", `test that groups answers into equivalence classes: ${EQUIVALENCE_TESTS}`)
    .option("--opponent <path>", "evaluated run or runs file for Creative Writing's rating; repeatable", appendValue)
    .optionsGroup("Server options:")
    .option("--concurrency <count>", "maximum number of concurrent requests per server", parseNumber)
    .option("--model-key-env <variable>", "environment variable with the API key of --model")
    .option("--judge-key-env <variable>", "environment variable with the API key of --judge")
    .option("--embedder-key-env <variable>", "environment variable with the API key of --embedder")
    .option("--equivalence-key-env <variable>", "environment variable with the API key of --equivalence judge:URL")
    .option("--reward-key-env <variable>", "environment variable with the API key of --reward-model")
    .addHelpText("after", formatExamples("eval writing-bench -m runs/quickstart --judge http://localhost:8080/v1"))
    .action((nameOrPath, flags) => {
      const { modelKeyEnv, judgeKeyEnv, embedderKeyEnv, equivalenceKeyEnv, rewardKeyEnv, ...otherFlags } = flags;
      const { json, concurrency, rewardModel, rewardApi, opponent, device, ...settings } = otherFlags;
      const { model, judge, embedder, equivalence, rubric } = settings;
      const reward = rewardModel && parseModel(rewardModel, rewardKeyEnv, concurrency);
      const sharedJudgeKeyEnv = haveDifferentOrigins(judge, equivalence) ? undefined : judgeKeyEnv;
      let quality: EvaluateOptions["quality"];
      if (typeof reward === "object") quality = { type: "server", api: rewardApi, ...reward };
      else if (reward) quality = { type: "model", model: reward };
      return runJob(flags, formatEvaluation, async (api, job) => {
        const result = await api.evaluate({
          ...job,
          ...settings,
          ...parseBenchmark(nameOrPath),
          local: await parseDeviceOption(device),
          model: model && parseModel(model, modelKeyEnv, concurrency),
          judge: judge && parseModel(judge, judgeKeyEnv, concurrency),
          embedder: typeof embedder === "string" ? parseModel(embedder, embedderKeyEnv) : embedder,
          equivalence: parseEquivalence(api, equivalence, equivalenceKeyEnv ?? sharedJudgeKeyEnv),
          rubric: rubric && (await readRubric(rubric)),
          opponents: opponent,
          quality,
        });
        const { judgments, failedJudgments, drafts, brokenDrafts } = result.counts;
        if ((judgments > 0 && failedJudgments === judgments) || (drafts > 0 && brokenDrafts === drafts))
          process.exitCode = 1;
        return addMetricValues(result);
      });
    });
}

/** A value that looks like a file name must exist, so that a mistyped path is not used as the rubric's text. */
async function readRubric(textOrPath: string): Promise<string> {
  if (!existsSync(textOrPath) && !/^\S+\.\w+$/.test(textOrPath)) return textOrPath;
  const { readOptionalUtf8 } = await import("../../util/files.ts");
  const rubric = await readOptionalUtf8(textOrPath);
  if (rubric === undefined) throw new NotFoundError(`--rubric ${textOrPath}: no such file`);
  return rubric;
}

function parseBenchmark(nameOrPath: string): Pick<EvaluateOptions, "benchmark" | "prompts"> {
  const benchmark = [...PUBLIC_BENCHMARKS, "custom" as const].find((name) => name === nameOrPath);
  if (benchmark) return { benchmark };
  if (existsSync(nameOrPath) || /[./\\]/.test(nameOrPath)) return { benchmark: "custom", prompts: nameOrPath };
  throw new NotFoundError(
    `${nameOrPath} is neither a file nor a benchmark. The benchmarks are ${PUBLIC_BENCHMARKS.join(", ")}`,
  );
}
