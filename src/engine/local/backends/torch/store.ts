// Named tensors in one flat buffer. Those of one kind are adjacent, so that sibling projections form one matrix without a
// copy, and the optimizer updates long ranges.
import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import type { Weights } from "../../../../model/safetensors/tensors.ts";
import { FormatError } from "../../../../util/errors.ts";
import { type FloatType, getMatrixShape, type TensorSpec, type TensorStore } from "../../backend.ts";
import {
  BLOCK_SIZE,
  CODE_BYTES_PER_BLOCK,
  dequantize,
  type QuantizedBlocks,
  type QuantizedType,
  quantizeInto,
} from "./quantization.ts";
import * as aten from "./runtime/aten.ts";
import { pinHostMemory } from "./runtime/cuda.ts";
import { Scope, withScope } from "./runtime/scope.ts";
import { countElements, type Tensor, type TorchDevice } from "./runtime/tensor.ts";
import { BYTES_PER_ELEMENT, download, uploadIndices, uploadInto, withHostTensor } from "./runtime/transfer.ts";

/** Elements that are read from a file, or moved between devices, at a time. */
export const CHUNK_ELEMENT_COUNT = 1 << 24;

export interface StoreEntry {
  spec: TensorSpec;
  /** In elements, among the quantized tensors or among the others. */
  start: number;
  length: number;
}

export class TorchStore implements TensorStore {
  readonly device: TorchDevice;
  readonly dtype: FloatType;
  /** By ascending `start`. */
  readonly entries = new Map<string, StoreEntry>();
  private readonly specsByName: ReadonlyMap<string, TensorSpec>;
  private readonly lengths = { plain: 0, quantized: 0 };
  private readonly quantizedType?: QuantizedType;
  private readonly memory = new Scope();
  private readonly derivedMemory = new Scope();
  private readonly derived = new Map<string, unknown>();
  private buffers?: { values: Tensor; quantized?: QuantizedBlocks };
  private unpin?: () => void;
  private closed = false;

  /** Every tensor that is not quantized has the type `dtype`. Memory is allocated on first use. */
  constructor(device: TorchDevice, dtype: FloatType, specs: readonly TensorSpec[]) {
    this.device = device;
    this.dtype = dtype;
    this.specsByName = new Map(specs.map((spec) => [spec.name, spec]));
    const kinds = Map.groupBy(specs, ({ name, shape }) => `${shape.length} ${name.split(".").at(-1)}`);
    for (const spec of [...kinds.values()].flat()) {
      const [region, length] = [isQuantized(spec) ? "quantized" : "plain", countElements(spec.shape)] as const;
      if (isQuantized(spec)) this.quantizedType = spec.type as QuantizedType;
      this.entries.set(spec.name, { spec, start: this.lengths[region], length });
      this.lengths[region] += length;
    }
  }

  get specs(): ReadonlyMap<string, TensorSpec> {
    this.assertOpen();
    return this.specsByName;
  }

  /** All tensors that are not quantized, as one vector. */
  get values(): Tensor {
    return this.getBuffers().values;
  }

  /** One tensor, or adjacent ones joined along axis 0. A quantized matrix gives a copy in the current scope. */
  get(...names: string[]): Tensor {
    const entries = names.map((name) => this.getEntry(name));
    const { spec, start } = entries[0];
    const last = entries[entries.length - 1];
    const length = last.start + last.length - start;
    if (length !== entries.reduce((total, entry) => total + entry.length, 0)) {
      throw new Error(`The tensors ${names.join(", ")} are not adjacent`);
    }
    const values = isQuantized(spec)
      ? withScope(() => dequantize(this.getBlocks(start, length), spec.type as QuantizedType, this.dtype))
      : this.values.narrow(0, start, length);
    return values.view(-1, ...spec.shape.slice(1));
  }

  /** `get`, or undefined if the store lacks the first name. */
  find(...names: string[]): Tensor | undefined {
    return this.specs.has(names[0]) ? this.get(...names) : undefined;
  }

  /** Keeps tensors that are computed from this store's until `invalidateDerived`. */
  memoize<T>(key: string, compute: () => T): T {
    this.assertOpen();
    return this.derived.getOrInsertComputed(key, () => this.derivedMemory.run(compute)) as T;
  }

  /** Call it after writing to `values`. */
  invalidateDerived(): void {
    this.derived.clear();
    this.derivedMemory.free();
  }

  async load(name: string, file: Weights, storedName: string, rowCount: number): Promise<void> {
    await this.allocate();
    const { spec, start } = this.getEntry(name);
    const [, columnCount] = getMatrixShape(spec);
    const storedType = file.getInfo(storedName).dtype.toLowerCase() as FloatType;
    const elementBytes = BYTES_PER_ELEMENT[storedType];
    const elementCount = rowCount * columnCount;
    const buffer = Buffer.allocUnsafeSlow(Math.min(elementCount, CHUNK_ELEMENT_COUNT) * elementBytes);
    for (let offset = 0; offset < elementCount; offset += CHUNK_ELEMENT_COUNT) {
      const length = Math.min(CHUNK_ELEMENT_COUNT, elementCount - offset);
      const bytes = buffer.subarray(0, length * elementBytes);
      await file.read(storedName, bytes, offset * elementBytes);
      withHostTensor(bytes, storedType, (stored) => {
        const values = aten.copy(stored, storedType, this.device);
        // Multiplying by 0 leaves only the values that are not finite.
        if (download(aten.sum(aten.multiply(values, 0), [0], true))[0] !== 0) {
          throw new FormatError(`${file.source}: ${storedName} has values that are not finite`);
        }
        if (!isQuantized(spec)) aten.copyInto(this.values.narrow(0, start + offset, length), values);
        else quantizeInto(this.getBlocks(start + offset, length), aten.cast(values, "f32"), spec.type as QuantizedType);
      });
    }
    this.invalidateDerived();
  }

  writeRows(name: string, firstRow: number, values: Float32Array): void {
    const [, columnCount] = getMatrixShape(this.getEntry(name).spec);
    const target = this.get(name).view(-1);
    uploadInto(target.narrow(0, firstRow * columnCount, values.length), values);
    this.invalidateDerived();
  }

  read(name: string): Float32Array {
    return download(this.get(name));
  }

  async readRows(name: string, rowIndices: readonly number[]): Promise<Float32Array> {
    return withScope(() => download(aten.indexSelect(this.get(name), 0, uploadIndices(this.device, rowIndices))));
  }

  async copyFrom(source: TorchStore): Promise<void> {
    const isRemote = source.device.kind !== this.device.kind;
    const chunkLength = isRemote ? CHUNK_ELEMENT_COUNT : this.lengths.plain;
    for (let start = 0; start < this.lengths.plain; start += chunkLength) {
      const length = Math.min(chunkLength, this.lengths.plain - start);
      const chunk = source.values.narrow(0, start, length);
      // The device converts faster than the host.
      withScope(() =>
        aten.copyInto(this.values.narrow(0, start, length), isRemote ? aten.copy(chunk, "f32", this.device) : chunk),
      );
      await yieldToEventLoop();
    }
    this.invalidateDerived();
  }

  /** For a store in host memory whose values go to a GPU and back. */
  async pin(): Promise<void> {
    await this.allocate();
    this.unpin ??= await pinHostMemory(this.values);
  }

  /** What the first use would do, but without blocking the event loop for the seconds that a large host store takes. */
  async allocate(): Promise<void> {
    if (this.buffers) return;
    const { values } = this.getBuffers(false);
    const chunkLength = this.device.kind === "cpu" ? CHUNK_ELEMENT_COUNT : this.lengths.plain;
    for (let start = 0; start < this.lengths.plain; start += chunkLength) {
      aten.fillInto(values.narrow(0, start, Math.min(chunkLength, this.lengths.plain - start)), 0);
      await yieldToEventLoop();
    }
  }

  /** Also frees the memory, until the next use. */
  clear(): void {
    this.invalidateDerived();
    this.unpin?.();
    this.memory.free();
    this.buffers = this.unpin = undefined;
  }

  free(): void {
    this.clear();
    this.closed = true;
  }

  private assertOpen(): void {
    if (this.closed) throw new Error("The model is closed");
  }

  private getEntry(name: string): StoreEntry {
    const entry = this.entries.get(name);
    if (!entry) throw new Error(`There is no tensor ${name}`);
    return entry;
  }

  private getBuffers(zeroed = true): { values: Tensor; quantized?: QuantizedBlocks } {
    this.assertOpen();
    const { device, quantizedType, lengths } = this;
    const blockCount = lengths.quantized / BLOCK_SIZE;
    this.buffers ??= this.memory.run(() => ({
      values: zeroed
        ? aten.full(device, this.dtype, [lengths.plain], 0)
        : aten.empty(device, this.dtype, [lengths.plain]),
      quantized: quantizedType && {
        codes: aten.full(device, "i8", [blockCount, CODE_BYTES_PER_BLOCK[quantizedType]], 0),
        scales: aten.full(device, "f16", [blockCount, 1], 0),
      },
    }));
    return this.buffers;
  }

  private getBlocks(start: number, length: number): QuantizedBlocks {
    const { codes, scales } = this.getBuffers().quantized as QuantizedBlocks;
    const first = start / BLOCK_SIZE;
    const count = length / BLOCK_SIZE;
    return { codes: codes.narrow(0, first, count), scales: scales.narrow(0, first, count) };
  }
}

function isQuantized({ type }: TensorSpec): boolean {
  return type.startsWith("q");
}
