// Runs an encoder on packed batches, and pools the hidden states on the host.
import type { Pooling } from "../../../../model/config/embedder-config.ts";
import { splitIntoChunks } from "../../../../util/numbers.ts";
import type { EncoderModel } from "../../backend.ts";
import { packEncoderInputs, runEncoderLayers } from "../../encoder.ts";
import type { EncoderInput } from "../../nn/ops.ts";
import { EncoderGraph } from "./encoder-graph.ts";
import type { Device } from "./runtime/device.ts";
import { Graph } from "./runtime/graph.ts";
import type { GgmlStore } from "./store.ts";

/** On the CPU, a batch's activations should fit in the cache. */
const BATCH_TOKENS = { cpu: 512, gpu: 4096 };
/** The device lock is released after this many batches, so that other work can run. */
const BATCHES_PER_LOCK = 32;

export async function runEncoder(
  device: Device,
  model: EncoderModel & { weights: GgmlStore },
  inputs: readonly EncoderInput[],
  output: Pooling | "logits",
  signal?: AbortSignal,
): Promise<Float32Array[]> {
  const { hiddenSize } = model.config;
  const results: Float32Array[] = new Array(inputs.length);
  async function runBatch(targetDevice: Device, batch: readonly number[]): Promise<void> {
    const g = new Graph(targetDevice, hiddenSize < 256 ? 1 : undefined);
    const batchInputs = batch.map((index) => inputs[index]);
    const result = g.addOutput(runEncoderLayers(new EncoderGraph(g, model, batchInputs), output));
    await g.run(signal);
    let start = 0;
    batchInputs.forEach(({ tokens: { length } }, i) => {
      results[batch[i]] =
        output === "logits"
          ? device.read(result, 2, 2 * i)
          : poolStates(device.read(result, length * hiddenSize, start * hiddenSize), hiddenSize, output);
      start += length;
    });
  }
  const allBatches = packEncoderInputs(inputs, BATCH_TOKENS[device.kind === "cpu" ? "cpu" : "gpu"]);
  for (const batches of splitIntoChunks(allBatches, BATCHES_PER_LOCK)) {
    const queue = batches.values();
    const drainQueue = async (targetDevice: Device): Promise<void> => {
      for (const batch of queue) await runBatch(targetDevice, batch);
    };
    await device.withLock<[], unknown>(() =>
      device.canPartition && batches.length >= 4 ? device.runPartitioned(drainQueue) : drainQueue(device),
    );
  }
  return results;
}

/** Mean pooling returns the sum, since the caller normalizes the result. */
function poolStates(states: Float32Array, hiddenSize: number, pooling: Pooling): Float32Array {
  if (pooling === "lasttoken") return states.slice(-hiddenSize);
  const pooled = states.slice(0, hiddenSize);
  if (pooling === "cls") return pooled;
  const isMean = pooling === "mean";
  for (let rowStart = hiddenSize; rowStart < states.length; rowStart += hiddenSize) {
    for (let i = 0; i < hiddenSize; i++)
      pooled[i] = isMean ? pooled[i] + states[rowStart + i] : Math.max(pooled[i], states[rowStart + i]);
  }
  return pooled;
}
