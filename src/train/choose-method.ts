// Resolves the method, selector and scorer that a config names to built-in implementations or to the user's own.
import { createDarling } from "../method/algorithms/darling.ts";
import { createDpwriter } from "../method/algorithms/dpwriter.ts";
import { createGapo } from "../method/algorithms/gapo.ts";
import { grpo } from "../method/algorithms/grpo.ts";
import { unlikeliness } from "../method/algorithms/unlikeliness.ts";
import type { Selector } from "../method/branching.ts";
import type { EquivalenceFunction } from "../method/equivalence-classes.ts";
import type { GroupReward, Method } from "../method/group.ts";
import { createEmbeddingSelector, ngramSelector, noSelector } from "../method/selectors.ts";
import type { ModelRegistry } from "../registry/model-registry.ts";
import { createFunctionScorer, openScorer, type ScoreFunction } from "../registry/scorers.ts";
import type { EmbeddingMode } from "../scoring/embedders/embedder.ts";
import type { EquivalenceSettings, ModelSettings, ScorerSettings } from "../scoring/settings.ts";
import type { Scorer } from "../scoring/types.ts";
import { SettingError } from "../util/errors.ts";
import { importDefault, MODULE_PATH } from "../util/user-module.ts";
import type { METHODS, RlConfig } from "./settings.ts";

/** Functions passed through the API, which override what the config names. */
export interface UserFunctions {
  /** A bare reward function does not branch, unless `rl.branching.enabled` is set. */
  method?: Method | GroupReward;
  selector?: Selector;
  quality?: ScoreFunction;
}

/** What is needed to open the models that score and compare answers. */
export interface ScoringContext {
  registry: ModelRegistry;
  models: { quality: ScorerSettings; embedder: ModelSettings; equivalence: EquivalenceSettings };
  userFunctions: UserFunctions;
  /** The default model of a fluency scorer. */
  baseModel: string;
}

type MethodFactory = (scoring: ScoringContext, settings: RlConfig) => Method | Promise<Method>;

const METHOD_FACTORIES: Record<string, MethodFactory> = {
  dpwriter: async (scoring, settings) => createDpwriter(settings.reward, await openSemanticTerm(scoring, settings)),
  grpo: () => grpo,
  unlikeliness: () => unlikeliness,
  darling: async (scoring, settings) => createDarling(await openEquivalenceFunction(scoring, settings)),
  gapo: async (scoring, settings) => createGapo(await openEquivalenceFunction(scoring, settings)),
} satisfies Record<(typeof METHODS)[number], MethodFactory>;

export async function openMethod(scoring: ScoringContext, settings: RlConfig): Promise<Method> {
  const userMethod = await loadUserMethod(scoring.userFunctions, settings);
  return userMethod ?? METHOD_FACTORIES[settings.method](scoring, settings);
}

/** The method from the API or from a module; undefined if the run uses a built-in one. */
export async function loadUserMethod(userFunctions: UserFunctions, settings: RlConfig): Promise<Method | undefined> {
  if (!userFunctions.method && !MODULE_PATH.test(settings.method)) return undefined;
  const value = userFunctions.method ?? (await importDefault<Method | GroupReward>(settings.method));
  if (typeof value === "function") return { reward: value, branches: false };
  if (typeof value?.reward === "function") return { ...value };
  const source = userFunctions.method ? "method" : settings.method;
  throw new SettingError(`${source}: a method must be a reward function, or an object with one as \`reward\``);
}

export async function openSelector(scoring: ScoringContext, { branching, reward }: RlConfig): Promise<Selector> {
  const { registry, models, userFunctions } = scoring;
  if (userFunctions.selector) return userFunctions.selector;
  const name = branching.selector;
  if (name === "embedding") {
    const embedder = (await registry.openEmbedder(models.embedder)).withMode(getEmbeddingMode(reward));
    return createEmbeddingSelector((texts) => embedder.embed(texts, registry.options.signal));
  }
  const selector = { ngram: ngramSelector, none: noSelector }[name] ?? (await importDefault<Selector>(name));
  if (typeof selector !== "function") throw new SettingError(`${name}: a selector must be a function`);
  return selector;
}

export async function openQualityScorer(scoring: ScoringContext): Promise<Scorer> {
  const { quality } = scoring.userFunctions;
  if (quality) return createFunctionScorer("a function", quality);
  return openScorer(scoring.registry, scoring.models.quality, scoring.baseModel);
}

/** The embedders that `openMethod` and `openSelector` may open. */
export function listEmbedders({ models, userFunctions }: ScoringContext, settings: RlConfig): ModelSettings[] {
  const { method, reward, branching } = settings;
  const embedders = new Set<ModelSettings>();
  if (!userFunctions.method && method === "dpwriter" && hasSemanticTerm(reward)) embedders.add(reward.embedder);
  if (!userFunctions.selector && branching.selector === "embedding") embedders.add(models.embedder);
  if (usesEquivalence(userFunctions, settings) && models.equivalence.type === "embedding") {
    embedders.add(models.equivalence.model);
  }
  return [...embedders];
}

export function usesEquivalence(userFunctions: UserFunctions, { method }: RlConfig): boolean {
  return !userFunctions.method && (method === "darling" || method === "gapo");
}

function hasSemanticTerm({ preset, semanticWeight, diversityWeight }: RlConfig["reward"]): boolean {
  return preset !== "paper" && semanticWeight * diversityWeight !== 0;
}

function getEmbeddingMode({ version }: RlConfig["reward"]): EmbeddingMode {
  return version === 1 ? { truncate: true } : { rejectUnreadable: "all" };
}

async function openSemanticTerm(
  { registry }: ScoringContext,
  { reward }: RlConfig,
): Promise<Parameters<typeof createDpwriter>[1]> {
  if (!hasSemanticTerm(reward)) return undefined;
  const embedder = (await registry.openEmbedder(reward.embedder)).withMode(getEmbeddingMode(reward));
  return { weight: reward.semanticWeight, embed: (texts) => embedder.embed(texts, registry.options.signal) };
}

async function openEquivalenceFunction(
  { registry, models }: ScoringContext,
  { reward }: RlConfig,
): Promise<EquivalenceFunction> {
  const { signal, onProgress } = registry.options;
  function onFailure(reason: string): boolean {
    onProgress?.({ type: "warning", message: `Two answers could not be compared, and count as different: ${reason}` });
    return false;
  }
  const equivalence = await registry.openEquivalence(models.equivalence, onFailure, getEmbeddingMode(reward));
  // Embeddings are cached per prompt object. Copying it limits the cache to this call, so a resume gives the same result.
  return (prompt, pairs) => equivalence.areEquivalent({ ...prompt }, pairs, signal);
}
