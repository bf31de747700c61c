// Usage: node self-test.js KIND DIRECTORY. Trains and samples a tiny model on the device, times a matmul, and prints a
// `ProbeResult`. It runs in its own process, because an incompatible build or driver aborts.
import type { ModelConfig } from "../../../../../model/config/model-config.ts";
import type { Tokenizer } from "../../../../../model/tokenizer/tokenizer.ts";
import { range } from "../../../../../util/numbers.ts";
import { createRandom, sampleGaussian } from "../../../../../util/random.ts";
import type { PolicySpec } from "../../../../types.ts";
import { createAdapter } from "../../../adapter.ts";
import { getF32Specs } from "../../../backend.ts";
import { LocalPolicy } from "../../../policy.ts";
import { LocalSampler } from "../../../sampling/sampler.ts";
import { Optimizer } from "../../../training/optimizer.ts";
import { GgmlBackend } from "../backend.ts";
import { detectF16Operands } from "../operand-range.ts";
import { loadGgml } from "../runtime/binding.ts";
import { Device, listDevices } from "../runtime/device.ts";
import { countElements } from "../runtime/tensor.ts";
import { measureGigaflops } from "../speed.ts";
import type { ProbeResult } from "./probe.ts";

const VOCAB_SIZE = 200;
const CONFIG: ModelConfig = {
  ...{ architecture: "qwen3", head: "causal", tiedEmbeddings: true, qkNorm: true, qkvBias: false, outputBias: false },
  ...{
    mlpBias: false,
    layerCount: 2,
    hiddenSize: 64,
    intermediateSize: 128,
    headCount: 4,
    kvHeadCount: 2,
    headDim: 32,
  },
  ...{ vocabSize: VOCAB_SIZE, normEps: 1e-6, contextLength: 256, ropeTheta: 10_000 },
};

/** Returns the gradient norm, the log-probabilities after one step, and the sampler–trainer differences. */
async function runSelfTest(device: Device): Promise<number[]> {
  await detectF16Operands(device);
  const backend = new GgmlBackend(device);
  const model = backend.createModel({ config: CONFIG, baseVocabSize: VOCAB_SIZE, hasHead: true }, device.halfType);
  const values = backend.createStore(getF32Specs(model.weights));
  for (const [name, tensor] of values.tensors) {
    const random = createRandom(name);
    const sampleWeight = (): number => (name.includes("norm") ? 1 : 0.1 * sampleGaussian(random));
    values.writeRows(name, 0, new Float32Array(countElements(tensor)).map(sampleWeight));
  }
  await model.weights.copyFrom(values);

  const tokenizer = { size: VOCAB_SIZE, baseSize: VOCAB_SIZE } as Tokenizer;
  const spec = { tokenizer, trainedTokens: [3, 4], seed: 0 } as Partial<PolicySpec> as PolicySpec;
  const adapter = await createAdapter(model, { mode: "lora", rank: 16, alpha: 32, targets: ["proj"] }, spec);
  const adaptedModel = { model, adapter, vocabSize: VOCAB_SIZE };
  const limits = { packTokens: 512, keptTokens: 1024, maxLanes: 8, cacheTokens: 4096 };
  const sampler = new LocalSampler(adaptedModel, () => "", limits);
  const policy = new LocalPolicy({
    adaptedModel,
    sampler,
    limits,
    optimizer: new Optimizer(model, adapter.tensors),
    close: async () => {},
  });

  const prefix = range(80).map((i) => (i * i) % VOCAB_SIZE);
  const sequence = { tokens: prefix, trained: range(70, 10) };
  await policy.backward([sequence], () => -1);
  const optimizerOptions = { learningRate: 1e-3, tokenLearningRate: 1e-3, betas: [0.9, 0.99], epsilon: 1e-3 } as const;
  const { gradientNorm = 0 } = await policy.step({ ...optimizerOptions, weightDecay: 0, clipNorm: 0, divisor: 70 });
  const [logprobs] = await policy.logprobs([sequence]);

  const request = { seeds: range(8), maxTokens: 6, temperature: 1, stops: [] };
  const [continuations] = await policy.sample([{ ...request, prefix }]);
  const extendedPrefix = [...prefix, ...continuations[5].tokens];
  const [[next]] = await policy.sample([{ ...request, prefix: extendedPrefix }]);
  const [trainerLogprobs] = await policy.logprobs([
    { tokens: [...extendedPrefix, ...next.tokens], trained: range(6, extendedPrefix.length) },
  ]);
  return [gradientNorm, ...logprobs, ...next.logprobs.map((logprob, i) => logprob - trainerLogprobs[i])];
}

const [kind, directory] = process.argv.slice(2);
const ggml = loadGgml(directory);
const info = listDevices(ggml).find((candidate) => candidate.kind === kind);
// One thread, to minimize the effect of other processes on the timing.
const device = info && new Device(ggml, info, { threadCount: 1 });
const result: ProbeResult = device
  ? { description: device.description, results: await runSelfTest(device), gigaflops: await measureGigaflops(device) }
  : { problem: "no such device, or no driver for it" };
console.log(JSON.stringify(result));
