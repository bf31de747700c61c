import { checkShape, readValues, type Weights } from "../../model/safetensors/tensors.ts";
import { FormatError, SettingError } from "../../util/errors.ts";
import { range } from "../../util/numbers.ts";
import { createRandom } from "../../util/random.ts";
import type { PolicySpec, Tuning } from "../types.ts";
import type { Adapter, Model, TensorSpec, TensorStore } from "./backend.ts";
import { loadIntoStore } from "./checkpoint.ts";
import { checkTokens, EMBEDDING, getHeadName, listLinearLayers } from "./model.ts";
import { initializeTokenEmbeddings } from "./token-embeddings.ts";

function listEmbeddingNames({ config }: Model): string[] {
  return [...new Set([EMBEDDING, getHeadName(config)])];
}

/** `getRank` returns 0 for a linear layer that has no adapter. */
function getAdapterSpecs(model: Model, getRank: (linear: string) => number, tokenCount: number): TensorSpec[] {
  const { config } = model;
  const specs: TensorSpec[] = [];
  for (const layerIndex of range(config.layerCount)) {
    for (const { name, shape } of listLinearLayers(config)) {
      const linear = `model.layers.${layerIndex}.${name}`;
      const rank = getRank(linear);
      if (!rank) continue;
      specs.push({ name: `${linear}.lora_A`, type: "f32", shape: [rank, shape[1]] });
      specs.push({ name: `${linear}.lora_B`, type: "f32", shape: [rank, shape[0]] });
    }
  }
  for (const embedding of tokenCount > 0 ? listEmbeddingNames(model) : []) {
    specs.push({ name: `${embedding}.rows`, type: "f32", shape: [tokenCount, config.hiddenSize] });
  }
  return specs;
}

/** PEFT's initialization: A is uniform within ±1/√inputs, and B is zero. */
export async function createAdapter(
  model: Model,
  tuning: Tuning & { mode: "lora" },
  spec: PolicySpec,
): Promise<Adapter> {
  const { backend, config } = model;
  const tokens = [...new Set(spec.trainedTokens)].sort((a, b) => a - b);
  for (const token of tokens) checkTokens({ model, vocabSize: spec.tokenizer.size }, [token]);
  const getRank = (linear: string): number =>
    tuning.targets.some((target) => linear.endsWith(target)) ? tuning.rank : 0;
  if (!(Number.isInteger(tuning.rank) && tuning.rank > 0)) {
    throw new SettingError(`tuning.rank must be a positive integer; received ${tuning.rank}`);
  }
  if (!listLinearLayers(config).some(({ name }) => getRank(name) > 0)) {
    throw new SettingError(`tuning.targets must name a linear layer of the model; received [${tuning.targets}]`);
  }
  const store = backend.createStore(getAdapterSpecs(model, getRank, tokens.length));
  for (const { name, shape } of store.specs.values()) {
    if (!name.endsWith("lora_A")) continue;
    const random = createRandom(spec.seed, name);
    const bound = 1 / Math.sqrt(shape[1]);
    const values = new Float32Array(shape[1] * tuning.rank).map(() => bound * (2 * random() - 1));
    await backend.withLock(() => store.writeRows(name, 0, values));
  }
  await initializeEmbeddingRows(model, store, tokens, spec);
  return { tensors: store, scale: tuning.alpha / tuning.rank, tokens };
}

async function initializeEmbeddingRows(
  model: Model,
  store: TensorStore,
  tokens: readonly number[],
  spec: PolicySpec,
): Promise<void> {
  for (const embedding of listEmbeddingNames(model)) {
    for (const [id, row] of await initializeTokenEmbeddings(model, embedding, spec.tokenizer, spec.seed)) {
      const rowIndex = tokens.indexOf(id);
      if (rowIndex >= 0) await model.backend.withLock(() => store.writeRows(`${embedding}.rows`, rowIndex, row));
    }
  }
}

/** An external adapter may lack rows for `policySpec.trainedTokens`. Those are initialized as in a new adapter. */
export async function readAdapter(
  model: Model,
  file: Weights,
  { scale, tokens: storedTokens }: Omit<Adapter, "tensors">,
  vocabSize: number,
  policySpec?: PolicySpec,
): Promise<Adapter> {
  const { backend } = model;
  const tokens = [...new Set([...storedTokens, ...(policySpec?.trainedTokens ?? [])])].sort((a, b) => a - b);
  const getRank = (linear: string): number =>
    file.has(`${linear}.lora_A`) ? file.getInfo(`${linear}.lora_A`).shape[0] : 0;
  const specs = getAdapterSpecs(model, getRank, tokens.length);
  const expectedNames = new Set(specs.map(({ name }) => name));
  const unknownName = file.listNames().find((name) => !expectedNames.has(name));
  if (unknownName || specs.length === 0 || tokens.some((id) => id >= vocabSize)) {
    const detail = unknownName ? ` (it has ${unknownName})` : "";
    throw new FormatError(`${file.source}: the adapter was made for another model${detail}`);
  }
  // Validate the ranks and the token count against the tensor shapes before allocating device memory.
  for (const { name, shape } of getAdapterSpecs(model, getRank, storedTokens.length)) {
    checkShape(file, name, shape, "this model needs");
  }
  const tensors = backend.createStore(specs);
  using onError = new DisposableStack();
  onError.defer(() => tensors.free());
  if (!policySpec || tokens.length === storedTokens.length) await loadIntoStore(file, tensors);
  else {
    for (const { name, shape } of specs) if (!name.endsWith(".rows")) await tensors.load(name, file, name, shape[0]);
    await initializeEmbeddingRows(model, tensors, tokens, policySpec);
    const { hiddenSize } = model.config;
    for (const name of listEmbeddingNames(model).map((embedding) => `${embedding}.rows`)) {
      for (const [rowIndex, id] of storedTokens.entries()) {
        const row = await readValues(file, name, rowIndex * hiddenSize, hiddenSize);
        await backend.withLock(() => tensors.writeRows(name, tokens.indexOf(id), row));
      }
    }
  }
  onError.move();
  return { tensors, scale, tokens };
}
