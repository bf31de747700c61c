// The local engine: opens models on one device, and owns their memory.

import { readModelConfig } from "../../model/config/model-config.ts";
import { openWeights, type Weights } from "../../model/safetensors/tensors.ts";
import { type Closable, makeDisposable } from "../../util/disposable.ts";
import { FormatError, LimitError, SettingError } from "../../util/errors.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { Engine, PassOptions, PolicySpec, Sampler, SamplerSpec, Sequence } from "../types.ts";
import { createAdapter, readAdapter } from "./adapter.ts";
import {
  type AdaptedModel,
  type Adapter,
  type Backend,
  getF32Specs,
  type MemoryPlan,
  type Model,
  type TensorStore,
  type WeightLayout,
  type Workload,
} from "./backend.ts";
import { type CheckpointHeader, loadIntoStore, restoreOptimizer, withCheckpoint } from "./checkpoint.ts";
import { initializeMasters } from "./full-weights.ts";
import { computeWeightBytes, type WeightFormat } from "./memory.ts";
import { checkShapes, loadModel, MAX_ADDED_TOKENS, resolvePrecision } from "./model.ts";
import { openBackend } from "./open-backend.ts";
import { LocalPolicy } from "./policy.ts";
import { LocalSampler } from "./sampling/sampler.ts";
import type { ExecutionLimits, LocalSettings } from "./settings.ts";
import { Optimizer } from "./training/optimizer.ts";
import { computeLastHiddenStates, computeLogprobs } from "./training/passes.ts";

type ModelFiles = Pick<SamplerSpec, "directory" | "tokenizer"> & JobOptions;
/** Selects the model's head: the language-model head, the score head, or none. */
type ModelTask = "write" | "score" | "embed";

export interface FrozenModel extends Closable {
  contextLength: number;
  logprobs(sequences: readonly Sequence[], options?: PassOptions): Promise<Float32Array[]>;
  /** The last token's hidden state or, for a reward model, its score. */
  computeLastHiddenStates(sequences: readonly (readonly number[])[], signal?: AbortSignal): Promise<Float32Array[]>;
}

type OpenedModel = { adaptedModel: AdaptedModel; masterWeights?: TensorStore };
type FrozenSampler = Sampler & Pick<FrozenModel, "logprobs" | "close">;

export async function openLocalEngine(settings: LocalSettings, options: JobOptions = {}): Promise<LocalEngine> {
  return new LocalEngine(await openBackend(settings, options), settings);
}

export class LocalEngine implements Engine {
  readonly backend: Backend;
  private readonly settings: Omit<LocalSettings, "device">;
  readonly addsTokens = true;
  private limits?: ExecutionLimits;
  /** Reference-counted frozen weights, which a policy, its reference and a scorer can share. */
  private readonly sharedModels = new Map<string, { model: Promise<Model>; referenceCount: number }>();

  constructor(backend: Backend, settings: Omit<LocalSettings, "device">) {
    this.backend = backend;
    this.settings = settings;
  }

  /** Applies to models opened afterwards. By default, each model's limits are planned from the free memory. */
  setLimits(limits: ExecutionLimits): void {
    this.limits = limits;
  }

  /** Reads only the safetensors headers. */
  async planMemory(
    files: ModelFiles,
    workload: Omit<Workload, keyof WeightFormat>,
    task: ModelTask = "write",
  ): Promise<MemoryPlan> {
    const { memory } = this.settings;
    const isLoaded = workload.tuning?.mode !== "full" && this.sharedModels.has(getModelKey(files, task));
    const format = await this.readWeightFormat(files, task);
    return this.backend.planMemory({ ...workload, ...format, isLoaded }, memory && memory * 1e9);
  }

  async getWeightBytes(files: ModelFiles, task: ModelTask): Promise<number> {
    return computeWeightBytes(await this.readWeightFormat(files, task));
  }

  async openPolicy(spec: PolicySpec): Promise<LocalPolicy> {
    const { tuning, checkpoint } = spec;
    if (tuning.mode === "full" && this.settings.quantize) {
      throw new SettingError(`local.quantize=${this.settings.quantize} needs a frozen base, but tuning.mode=full`);
    }
    const limits = await this.resolveLimits(spec, "write", { tuning, reference: spec.reference !== undefined });
    await using cleanupOnError = new AsyncDisposableStack();
    const resources = cleanupOnError.adopt(new DisposableStack(), this.freeResources);
    const { adaptedModel, masterWeights } = await this.openAdaptedModel(spec, resources, spec, limits);
    if (!masterWeights || (adaptedModel.adapter ? "lora" : "full") !== tuning.mode) {
      throw new SettingError(`${checkpoint}: it was not trained with tuning.mode=${tuning.mode}`);
    }

    // Without a checkpoint, the reference is the untrained policy, recreated from its seed.
    const referenceSpec = { ...spec, checkpoint: spec.reference?.checkpoint };
    const initializationSpec = referenceSpec.checkpoint ? undefined : spec;
    const reference =
      spec.reference && (await this.openAdaptedModel(referenceSpec, resources, initializationSpec, limits));
    if (tuning.mode === "full") reference?.masterWeights?.free();

    const optimizer = resources.adopt(new Optimizer(adaptedModel.model, masterWeights, limits.offloadOptimizer), free);
    if (checkpoint && spec.resume) await restoreOptimizer(checkpoint, optimizer, spec.signal);
    resources.adopt(this.backend.createTrainingCache?.(adaptedModel, limits), free);
    const sampler = resources.adopt(createSampler(adaptedModel, spec, limits), free);
    const close = (): Promise<void> => this.freeResources(resources);
    cleanupOnError.move();
    return new LocalPolicy({
      adaptedModel,
      reference: reference?.adaptedModel,
      sampler,
      optimizer,
      limits,
      close,
    });
  }

  async openSampler(spec: SamplerSpec): Promise<FrozenSampler & AsyncDisposable> {
    const limits = await this.resolveLimits(spec, "write");
    await using cleanupOnError = new AsyncDisposableStack();
    const resources = cleanupOnError.adopt(new DisposableStack(), this.freeResources);
    const { adaptedModel } = await this.openAdaptedModel(spec, resources);
    const sampler = resources.adopt(createSampler(adaptedModel, spec, limits), free);
    cleanupOnError.move();
    return makeDisposable<FrozenSampler>({
      sample: (requests, signal) => sampler.sample(requests, signal),
      logprobs: (sequences, options) => computeLogprobs(adaptedModel, sequences, { ...limits, ...options }),
      close: () => this.freeResources(resources),
    });
  }

  /** Opens a model without a checkpoint or added tokens, for scoring or embedding. */
  async openFrozen(files: ModelFiles, task: ModelTask): Promise<FrozenModel & AsyncDisposable> {
    const limits = await this.resolveLimits(files, task);
    await using cleanupOnError = new AsyncDisposableStack();
    const resources = cleanupOnError.adopt(new DisposableStack(), this.freeResources);
    const model = await this.acquireSharedModel(files, task, resources);
    const adaptedModel: AdaptedModel = { model, vocabSize: files.tokenizer.baseSize };
    cleanupOnError.move();
    return makeDisposable<FrozenModel>({
      contextLength: model.config.contextLength,
      logprobs: (sequences, options) => computeLogprobs(adaptedModel, sequences, { ...limits, ...options }),
      computeLastHiddenStates: (sequences, signal) =>
        computeLastHiddenStates(adaptedModel, sequences, { ...limits, signal }),
      close: () => this.freeResources(resources),
    });
  }

  close(): Promise<void> {
    return this.backend.withLock(() => this.backend.releaseWorkspace());
  }

  /** Holds the device lock throughout, so that no pass runs on a partly freed model. */
  private readonly freeResources = (resources: DisposableStack): Promise<void> =>
    this.backend.withLock(() => resources.dispose());

  /** With `policySpec`, the result also has master weights: the checkpoint's, or newly initialized ones. */
  private async openAdaptedModel(
    spec: SamplerSpec,
    resources: DisposableStack,
    policySpec?: PolicySpec,
    limits?: ExecutionLimits,
  ): Promise<OpenedModel> {
    const { checkpoint } = spec;
    const vocabSize = spec.tokenizer.size;
    const acquireBase = (): Promise<Model> => this.acquireSharedModel(spec, "write", resources);
    const attachAdapter = async (getAdapter: (model: Model) => Promise<Adapter>): Promise<OpenedModel> => {
      const model = await acquireBase();
      const adapter = await getAdapter(model);
      const masterWeights = resources.adopt(adapter.tensors, free);
      return { adaptedModel: { model, adapter, vocabSize }, masterWeights };
    };
    const loadPrivateCopy = async (): Promise<Model> =>
      resources.adopt(await this.loadModel(spec, "write"), (model) => model.weights.free());
    const createMasters = ({ weights }: Model): TensorStore =>
      resources.adopt(this.backend.createStore(getF32Specs(weights), { offload: limits?.offloadOptimizer }), free);
    const loadCheckpoint = async (file: Weights, header: CheckpointHeader): Promise<OpenedModel> => {
      if (header.mode === "lora") {
        return attachAdapter((model) => readAdapter(model, file, header, vocabSize, policySpec));
      }
      const model = await loadPrivateCopy();
      const unknownName = file.listNames().find((name) => !model.weights.specs.has(name));
      if (unknownName) throw new FormatError(`${file.source}: it was made for another model (it has ${unknownName})`);
      const masterWeights = policySpec && createMasters(model);
      for (const store of [model.weights, masterWeights]) if (store) await loadIntoStore(file, store, spec.signal);
      return { adaptedModel: { model, vocabSize }, masterWeights };
    };

    // A merged export is its own base model, so it has no further weights to load.
    if (checkpoint && checkpoint !== spec.directory) return withCheckpoint(checkpoint, loadCheckpoint, spec);
    if (!policySpec) return { adaptedModel: { model: await acquireBase(), vocabSize } };
    const { tuning } = policySpec;
    if (tuning.mode === "lora") return attachAdapter((model) => createAdapter(model, tuning, policySpec));
    const model = await loadPrivateCopy();
    const masterWeights = createMasters(model);
    await initializeMasters(masterWeights, model, await readWeightLayout(spec, "write"), policySpec);
    return { adaptedModel: { model, vocabSize }, masterWeights };
  }

  private async loadModel(files: ModelFiles, task: ModelTask): Promise<Model> {
    return loadModel(this.backend, files.directory, await readWeightLayout(files, task), this.settings, files);
  }

  /** Disposing of `resources` releases the reference. The last release frees the weights. */
  private async acquireSharedModel(files: ModelFiles, task: ModelTask, resources: DisposableStack): Promise<Model> {
    const key = getModelKey(files, task);
    const createEntry = () => ({ model: this.loadModel(files, task), referenceCount: 0 });
    const entry = this.sharedModels.getOrInsertComputed(key, createEntry);
    entry.referenceCount++;
    let model: Model | undefined;
    resources.defer(() => {
      if (--entry.referenceCount > 0) return;
      this.sharedModels.delete(key);
      model?.weights.free();
    });
    model = await entry.model;
    return model;
  }

  private async resolveLimits(
    files: ModelFiles,
    task: ModelTask,
    workload: Partial<Workload> = {},
  ): Promise<ExecutionLimits> {
    if (this.limits) return this.limits;
    return (
      await this.planMemory(
        files,
        { reference: false, maxSequenceLength: 1024, concurrentSequenceCount: 8, ...workload },
        task,
      )
    ).limits;
  }

  private async readWeightFormat(files: ModelFiles, task: ModelTask): Promise<WeightFormat> {
    const layout = await readWeightLayout(files, task);
    await using file = makeDisposable(await openWeights(files.directory));
    checkShapes(file, layout);
    const precision = resolvePrecision(file, this.settings, this.backend.halfType);
    return { layout, precision, quantize: this.settings.quantize };
  }
}

function createSampler(adaptedModel: AdaptedModel, { tokenizer }: SamplerSpec, limits: ExecutionLimits): LocalSampler {
  return new LocalSampler(adaptedModel, (tokens) => tokenizer.decode(tokens), limits);
}

function free(resource?: { free(): void }): void {
  resource?.free();
}

/** `baseSize` is the number of embedding rows that are read, which depends on the reader version. */
function getModelKey({ directory, tokenizer }: ModelFiles, task: ModelTask): string {
  return `${task} ${tokenizer.baseSize} ${directory}`;
}

async function readWeightLayout({ directory, tokenizer }: ModelFiles, task: ModelTask): Promise<WeightLayout> {
  const config = await readModelConfig(directory, tokenizer.readerVersion);
  if (task === "write" && config.head !== "causal")
    throw new SettingError(`${directory} is a reward model: it cannot write`);
  if (task === "score" && config.head !== "score") {
    throw new SettingError(`${directory} is a language model, not a reward model with a sequence-classification head`);
  }
  const addedCount = tokenizer.size - tokenizer.baseSize;
  if (addedCount > MAX_ADDED_TOKENS) {
    throw new LimitError(`At most ${MAX_ADDED_TOKENS} tags can be added; received ${addedCount}`);
  }
  return { config, baseVocabSize: tokenizer.baseSize, hasHead: task !== "embed" };
}
