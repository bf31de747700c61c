// Plans a run's memory on the local engine, before any weights load.

import type { MemoryPlan } from "../engine/local/backend.ts";
import type { Sequence } from "../engine/types.ts";
import type { Prompt } from "../method/prompt.ts";
import { locateModel } from "../model/checkpoint/metadata.ts";
import { readModelConfig } from "../model/config/model-config.ts";
import { loadTokenizer } from "../model/tokenizer/tokenizer.ts";
import type { StageName } from "../run/directory.ts";
import { estimateEmbedderBytes } from "../scoring/embedders/local.ts";
import { isServer, type LocalModel, type ScorerSettings, toLocalModel } from "../scoring/settings.ts";
import { listEmbedders, usesEquivalence } from "../train/choose-method.ts";
import { findMax } from "../util/numbers.ts";
import type { Config } from "./config/schema.ts";
import type { RunContext } from "./run-context.ts";

export interface RunData {
  coldStart?: readonly Sequence[];
  prompts?: readonly Prompt[];
}

/** Throws an error that names the settings to change if the run cannot fit. `only: "sft"` excludes RL's models. */
export async function planRunMemory(context: RunContext, data: RunData, only?: StageName): Promise<MemoryPlan> {
  const { config, scoring } = context;
  const { registry, userFunctions } = scoring;
  const { renderer, limits, spec } = context.training;
  const { tuning } = config;
  const rl = only === "sft" ? undefined : config.rl;
  const prompts = (rl && data.prompts) ?? [];
  const engine = await registry.getLocalEngine();
  const dataLengths = [
    ...(data.coldStart ?? []).map(({ tokens }) => tokens.length),
    ...prompts.map((prompt) => renderer.prompt(prompt).length + limits.responseTokens),
  ];
  const lengths = dataLengths.length > 0 ? dataLengths : [limits.promptTokens + limits.responseTokens];
  let otherModelBytes = 0;
  const equivalence = rl && usesEquivalence(userFunctions, rl) ? config.equivalence : undefined;
  const decoders = [
    ...(rl && !userFunctions.quality ? listLocalScorers(config.quality, config) : []),
    ...(equivalence?.type === "judge" ? listLocalScorers(equivalence, config) : []),
  ];
  for (const { model, device, use } of decoders) {
    if (!(await registry.isPrimaryDevice(device))) continue;
    const { readerVersion } = context.record;
    const { directory } = await locateModel(model ?? spec.name, { ...registry.options, readerVersion });
    otherModelBytes += await engine.getWeightBytes(
      { directory, tokenizer: await loadTokenizer(directory, [], readerVersion) },
      use,
    );
  }
  const embedderNames = new Set<string>();
  for (const embedder of rl ? listEmbedders(scoring, rl) : []) {
    if (isServer(embedder)) continue;
    const { model, device } = toLocalModel(embedder);
    if (await registry.isPrimaryDevice(device)) embedderNames.add(model);
  }
  for (const name of embedderNames) otherModelBytes += await estimateEmbedderBytes(registry, name);
  return engine.planMemory(spec, {
    tuning,
    reference: (rl?.klWeight ?? 0) > 0,
    maxSequenceLength: Math.min(
      findMax(lengths),
      (await readModelConfig(spec.directory, spec.tokenizer.readerVersion)).contextLength,
    ),
    concurrentSequenceCount: rl ? Math.max(32, rl.promptsPerStep * rl.groupSize) : 0,
    otherModelBytes,
  });
}

/** The local scorers that do not share the policy's weights. */
function listLocalScorers(
  scorer: ScorerSettings,
  config: Config,
): (Partial<LocalModel> & { use: "score" | "write" })[] {
  if (scorer.type === "sum") return scorer.parts.flatMap((part) => listLocalScorers(part.scorer, config));
  if (scorer.type === "model") return [{ ...scorer, use: "score" }];
  if (scorer.type === "judge") return isServer(scorer.model) ? [] : [{ ...toLocalModel(scorer.model), use: "write" }];
  const hasSeparateWeights = scorer.type === "fluency" && (scorer.model !== undefined || config.tuning.mode === "full");
  return hasSeparateWeights ? [{ ...scorer, use: "write" }] : [];
}
