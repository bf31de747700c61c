import { type Command, InvalidArgumentError, Option } from "@commander-js/extra-typings";
import type { Aspect, Plan, WriteAllResult, WriteRequest, WriteResult, WriterOptions } from "../../index.ts";
import { SettingError } from "../../util/errors.ts";
import { runJob } from "../job.ts";
import {
  API_KEY_OPTION,
  appendValue,
  DEVICE_OPTION,
  formatExamples,
  JSON_OPTION,
  parseDeviceOption,
  parseModel,
  parseNumber,
  SERVER_MODEL_OPTION,
} from "../options.ts";
import type { ProgressDisplay } from "../progress.ts";
import { indentContinuation } from "../text.ts";

const SELECTORS = ["ngram", "embedding", "none"] as const;
const SERVER_APIS = ["vllm", "sglang", "llama.cpp", "ollama", "chat"] as const;

function appendTagPair(text: string, previousPairs: [string, string][] = []): [string, string][] {
  const separatorIndex = text.indexOf("=");
  if (separatorIndex < 1) throw new InvalidArgumentError("Expected tag=text.");
  return [...previousPairs, [text.slice(0, separatorIndex).trim(), text.slice(separatorIndex + 1).trim()]];
}

/** Splits a text such as "Setting: where it happens" at the colon, into the label and the description. */
function parseAspect([tag, text]: [string, string]): Aspect {
  const [, label, description] = text.match(/^([^:：]*[:：]?)\s*(.*)$/s) as RegExpMatchArray;
  return { tag, label: /[:：]$/.test(label) ? label : `${label}:`, description: description || undefined };
}

/** Reads the drafts from files that `write --json` printed. */
async function readDrafts(files: readonly string[]): Promise<{ plan: Plan }[]> {
  const { z } = await import("zod");
  const { readJson } = await import("../../util/files.ts");
  const schema = z.object({ drafts: z.array(z.object({ plan: z.record(z.string(), z.string()) })) });
  return (await Promise.all(files.map((file) => readJson(file, schema)))).flatMap(({ drafts }) => drafts);
}

export function addWriteCommand(program: Command): void {
  program
    .command("write")
    .description("Write diverse drafts for a prompt, each from a different plan.")
    .argument("[prompt]", "the writing instruction; omit it with --prompts")
    .option("-n, --drafts <count>", "number of drafts per prompt (default: 4)", parseNumber)
    .option("-m, --model <model>", "a run, directory, hub id, GGUF file, URL or URL#MODEL (default: Qwen/Qwen3-0.6B)")
    .option("--system <text>", "system message to send before the prompt")
    .option("--seed <number>", "random seed, to reproduce earlier drafts (default: random)", parseNumber)
    .option("--plain", "sample the drafts independently, without branching")
    .option("--rank <model>", 'sort the drafts by the scores of this reward model, or by "fluency"')
    .option(...JSON_OPTION)
    .optionsGroup("Steering options:")
    .option("--pin <tag=text>", "fix the goal, info, struct, lang or pres of every plan; repeatable", appendTagPair)
    .option("--aspect <tag=label>", 'use a custom aspect, such as "pov=Narrator: who"; repeatable', appendTagPair)
    .option("--unlike <file>", "avoid the plans of drafts that were saved with --json; repeatable", appendValue)
    .addOption(new Option("--selector <name>", "how to compare candidate aspects (default: ngram)").choices(SELECTORS))
    .option("--embedder <model>", "embedding model for --selector embedding")
    .option("--branch-factor <count>", "number of candidates for the first aspect (default: 4 per draft)", parseNumber)
    .optionsGroup("Sampling options:")
    .option("--temperature <number>", "sampling temperature of the drafts (default: 0.7)", parseNumber)
    .option("--top-p <number>", "nucleus sampling threshold of the drafts (default: 0.8)", parseNumber)
    .option("--plan-temperature <number>", "sampling temperature of the plans (default: 1)", parseNumber)
    .option("--max-tokens <count>", "token limit of one draft (default: 1024)", parseNumber)
    .option("--aspect-tokens <count>", "token limit of one aspect of a plan", parseNumber)
    .optionsGroup("Batch options:")
    .option("--prompts <file>", "write drafts for every prompt in this data file")
    .option("-o, --output <file>", "JSONL output file for --prompts; an existing file is resumed")
    .optionsGroup("Model options:")
    .addOption(new Option("--api <name>", "API of the server (default: detected)").choices(SERVER_APIS))
    .option(...SERVER_MODEL_OPTION)
    .option(...API_KEY_OPTION)
    .option("--trained", "the model was exported from a run and generates the plan tags (default: detected)")
    .option("--context-tokens <count>", "context length of a GGUF model (default: 4096)", parseNumber)
    .option(...DEVICE_OPTION)
    .addHelpText("after", formatExamples('write "Write a toast." -n 4', "write --prompts prompts.csv -o drafts.jsonl"))
    .action(async (instruction, flags) => {
      const { drafts, model, system, plain, rank, json, pin, aspect, unlike, prompts, output, ...otherFlags } = flags;
      const { api, serverModel, apiKeyEnv, device, ...settings } = otherFlags;
      const modelSource = model && parseModel(model, apiKeyEnv);
      const server = typeof modelSource === "object" ? modelSource : undefined;
      if (!server && (api ?? serverModel ?? apiKeyEnv) !== undefined) {
        throw new SettingError("--api, --server-model and --api-key-env need a server: pass its URL as --model");
      }
      const options: WriterOptions & Omit<WriteRequest, "prompt"> = {
        ...settings,
        n: drafts,
        model: server ? { ...server, api, model: serverModel ?? server.model } : modelSource,
        local: await parseDeviceOption(device),
        mode: plain ? "plain" : "branch",
        rank: rank === "fluency" ? { type: rank } : rank,
        pinned: pin && Object.fromEntries(pin),
        aspects: aspect?.map(parseAspect),
        unlike: unlike && (await readDrafts(unlike)),
      };
      if (instruction !== undefined && (prompts ?? output) === undefined) {
        return runJob(flags, formatDrafts, async (api, job, display) => {
          const prompt = { instruction, system };
          const result = await api.write({ ...options, ...job, ...createPreviewCallbacks(display), prompt });
          // Including the prompt makes the result a row that `diversity` and `eval` can read.
          return { ...prompt, ...result };
        });
      }
      if (prompts === undefined || output === undefined || (instruction ?? system) !== undefined) {
        throw new SettingError("Give either a prompt, with or without --system, or --prompts FILE and --output FILE");
      }
      await runJob(flags, formatWriteAllResult, async (api, job) => {
        const result = await api.writeAll({ ...options, ...job, prompts, output });
        if (result.failed.length > 0) process.exitCode = 1;
        return result;
      });
    });
}

/** On a TTY, previews each draft's latest aspect, and then its text as it is generated. */
function createPreviewCallbacks(display: ProgressDisplay): Pick<WriteRequest, "onRound" | "onDraft"> {
  if (!display.isLive) return {};
  return {
    onRound({ aspect, candidates, kept }) {
      for (const [index, candidateIndex] of kept.entries())
        display.showPreview(index, `${aspect}: ${candidates[candidateIndex].text}`);
    },
    onDraft: ({ index, plan, reasoning, answer }) =>
      display.showPreview(index, answer || reasoning || Object.values(plan).join("; ")),
  };
}

function formatUsage({ seed, usage }: Pick<WriteResult, "seed" | "usage">): string {
  return `Seed ${seed}. ${usage.calls} calls, ${usage.promptTokens} prompt tokens, ${usage.completionTokens} completion tokens.`;
}

function formatDrafts(result: WriteResult): string {
  const draftTexts = result.drafts.map(({ plan, answer, problem, cut, score }, i) => {
    const notes = [score !== undefined && `score ${score.toFixed(2)}`, problem, cut && "cut off at the token limit"];
    const title = [`Draft ${i + 1}`, ...notes].filter(Boolean).join(", ");
    const lines = Object.entries(plan).map(([tag, text]) => `  ${tag}: ${indentContinuation(text, "    ")}`);
    return [`── ${title}`, ...lines, "", answer, ""].join("\n");
  });
  return [...draftTexts, formatUsage(result)].join("\n");
}

function formatWriteAllResult(result: WriteAllResult): string {
  const { output, written, resumed, skipped, failed } = result;
  const formatRows = (label: string, rows: typeof skipped): string[] => [
    ...rows.slice(0, 10).map(({ file, line, reason }) => `${label} ${file}:${line}: ${reason}`),
    ...(rows.length > 10 ? [`${label} ${rows.length - 10} more.`] : []),
  ];
  const total = `${output}: ${written} prompts written, ${resumed} there already.`;
  return [...formatRows("Skipped", skipped), ...formatRows("Failed", failed), total, formatUsage(result)].join("\n");
}
