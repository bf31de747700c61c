import { ModelRegistry } from "../registry/model-registry.ts";
import { identifyLocalModel, identifyScorer } from "../registry/weights-identity.ts";
import type { JobOptions } from "../util/progress.ts";
import { validate } from "../util/validation.ts";
import { parseModelSource, toScorerSettings, type WriteSettings, writerSchema } from "./settings.ts";
import type { WriterOptions } from "./write.ts";

/**
 * The id of the weights that `model` currently refers to; undefined for a server whose weights cannot be identified.
 * `knownIds` are earlier results for the same `model`.
 */
export async function identifyWriter(
  model: WriterOptions["model"],
  knownIds: readonly string[],
  options: JobOptions,
): Promise<string | undefined> {
  const source = parseModelSource(validate({ model }, writerSchema, "write").model);
  if (typeof source === "string") return identifyLocalModel(source, options);
  const { identifyServedWeights } = await import("../clients/openai/weights-probe.ts");
  return (await identifyServedWeights(source, "chat", knownIds, options.signal)).id;
}

/** The id of the local weights that `rank` names, if any. */
export async function identifyRanker(rank: WriteSettings["rank"], options: JobOptions): Promise<string | undefined> {
  if (rank === undefined || typeof rank === "function") return undefined;
  await using registry = new ModelRegistry(options);
  return (await identifyScorer(registry, toScorerSettings(rank), { localOnly: true })) || undefined;
}
