// Named tensors: those of a safetensors file, of a model's shards, or in memory.
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { FormatError, getErrorMessage, NotFoundError, UnsupportedError } from "../../util/errors.ts";
import { readJson } from "../../util/files.ts";
import { BYTES_PER_VALUE, type FloatType, isFloatType, toFloat32 } from "./floats.ts";
import { openTensorFile, type StoredTensor, type TensorFile } from "./reader.ts";

export { encodeSafetensorsHeader, writeSafetensors } from "./writer.ts";

interface TensorInfo {
  dtype: FloatType;
  shape: number[];
  byteLength: number;
}

export interface Weights extends AsyncDisposable {
  /** The path that error messages name. */
  readonly source: string;
  readonly metadata: Record<string, string>;
  listNames(): string[];
  has(name: string): boolean;
  /** Throws an InputError if the tensor is missing or is not F32, F16 or BF16. */
  getInfo(name: string): TensorInfo;
  /** Fills `target` with the tensor's bytes, starting `byteOffset` bytes into the tensor. */
  read(name: string, target: Uint8Array, byteOffset?: number): Promise<void>;
  readFloat32(name: string): Promise<Float32Array>;
  close(): Promise<void>;
}

export const MODEL_WEIGHTS_FILE = "model.safetensors";
export const SHARD_INDEX_FILE = "model.safetensors.index.json";

const shardSchema = z.string().regex(/^[^/\\:]+\.safetensors$/, "not a safetensors file in this directory");
const indexSchema = z.object({ weight_map: z.record(z.string(), shardSchema) });

export async function openSafetensors(file: string): Promise<Weights> {
  return createWeights(file, await openTensorFile(file));
}

/** Opens a model's weights, in one file or in shards. */
export async function openWeights(directory: string): Promise<Weights> {
  const names = await readdir(directory).catch((cause) => {
    throw new NotFoundError(`${directory}: ${getErrorMessage(cause)}`, { cause });
  });
  if (findWeightsFile(names, directory) === MODEL_WEIGHTS_FILE)
    return openSafetensors(join(directory, MODEL_WEIGHTS_FILE));
  await using stack = new AsyncDisposableStack();
  const tensors = new Map<string, StoredTensor>();
  for (const shardName of await readShardNames(directory)) {
    const shard = stack.adopt(await openTensorFile(join(directory, shardName)), (file) => file.close());
    for (const [name, tensor] of shard.tensors) {
      const duplicate = tensors.get(name);
      if (duplicate)
        throw new FormatError(`${tensor.file}: ${name} is in ${duplicate.file} too; are they of two models?`);
      tensors.set(name, tensor);
    }
  }
  const shards = stack.move();
  return createWeights(join(directory, SHARD_INDEX_FILE), {
    tensors,
    metadata: {},
    close: () => shards.disposeAsync(),
  });
}

/** Returns which of `names` holds the weights or indexes their shards. */
export function findWeightsFile(names: readonly string[], source: string): string {
  const entry = [MODEL_WEIGHTS_FILE, SHARD_INDEX_FILE].find((name) => names.includes(name));
  if (entry) return entry;
  const unsupportedFile = names.find((name) => /\.(gguf|pth?)$|model.*\.bin$/.test(name));
  const hint = unsupportedFile
    ? `; ${unsupportedFile} is in a format that cannot be read, so use the model's safetensors release`
    : "";
  const ErrorClass = unsupportedFile ? UnsupportedError : NotFoundError;
  throw new ErrorClass(`${source}: found neither ${MODEL_WEIGHTS_FILE} nor ${SHARD_INDEX_FILE}${hint}`);
}

export async function readShardNames(directory: string): Promise<string[]> {
  const index = await readJson(join(directory, SHARD_INDEX_FILE), indexSchema);
  return [...new Set(Object.values(index.weight_map))].sort();
}

export interface FloatTensor {
  name: string;
  shape: number[];
  data: Float32Array;
}

/** Wraps in-memory tensors as `Weights`. */
export function createMemoryWeights(
  file: string,
  floatTensors: readonly FloatTensor[],
  metadata: Record<string, string>,
): Weights {
  const tensors = new Map<string, StoredTensor>();
  for (const { name, shape, data } of floatTensors) {
    const read: StoredTensor["read"] = async (target, byteOffset) =>
      target.set(new Uint8Array(data.buffer, data.byteOffset + byteOffset, target.length));
    tensors.set(name, { file, dtype: "F32", shape, byteLength: data.byteLength, read });
  }
  return createWeights(file, { tensors, metadata, close: async () => {} });
}

function createWeights(source: string, { tensors, metadata, close }: TensorFile): Weights {
  function getTensor(name: string): StoredTensor {
    const tensor = tensors.get(name);
    if (!tensor) throw new FormatError(`${source}: the tensor ${name} is missing`);
    return tensor;
  }
  const weights: Weights = {
    source,
    metadata,
    listNames: () => [...tensors.keys()],
    has: (name) => tensors.has(name),
    getInfo(name) {
      const { file, dtype, shape, byteLength } = getTensor(name);
      if (!isFloatType(dtype)) throw new UnsupportedError(`${file}: ${name} has dtype ${dtype}, not F32, F16 or BF16`);
      return { dtype, shape: [...shape], byteLength };
    },
    async read(name, target, byteOffset = 0) {
      const tensor = getTensor(name);
      if (byteOffset < 0 || byteOffset + target.length > tensor.byteLength) {
        throw new RangeError(`${name} has ${tensor.byteLength} bytes: cannot read ${target.length} from ${byteOffset}`);
      }
      await tensor.read(target, byteOffset);
    },
    async readFloat32(name) {
      const { dtype, byteLength } = weights.getInfo(name);
      return readValues(weights, name, 0, byteLength / BYTES_PER_VALUE[dtype]);
    },
    close,
    [Symbol.asyncDispose]: close,
  };
  return weights;
}

/** Reads `count` values of the tensor `name`, starting at the index `start`. */
export async function readValues(file: Weights, name: string, start: number, count: number): Promise<Float32Array> {
  const { dtype } = file.getInfo(name);
  const bytes = new Uint8Array(count * BYTES_PER_VALUE[dtype]);
  await file.read(name, bytes, start * BYTES_PER_VALUE[dtype]);
  return toFloat32(bytes, dtype);
}

/** Validates a shape from another file before memory is allocated for it. `expectedBy` names that file in the error. */
export function checkShape(file: Weights, name: string, expected: readonly number[], expectedBy: string): void {
  const { shape } = file.getInfo(name);
  if (`${shape}` !== `${expected}`) {
    throw new FormatError(`${file.source}: ${name} is [${shape}], but ${expectedBy} [${expected}]`);
  }
}
