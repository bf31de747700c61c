// Opens a policy for a custom training loop, without a run directory.
import type { z } from "zod";
import type { LocalSettings } from "../engine/local/settings.ts";
import type { Policy, Sampler } from "../engine/types.ts";
import { loadRenderer, type Renderer } from "../model/chat/renderer.ts";
import { getTrainingRendererSettings, locateModel } from "../model/checkpoint/metadata.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import { type Closable, makeDisposable } from "../util/disposable.ts";
import type { JobOptions } from "../util/progress.ts";
import { validate } from "../util/validation.ts";
import { configSchema } from "./config/schema.ts";

const settingsSchema = configSchema.pick({ model: true, seed: true, format: true, tuning: true });

export interface PolicyOptions extends JobOptions, z.input<typeof settingsSchema> {
  local?: Partial<LocalSettings>;
  /** Keeps the starting weights, for `logprobs(…, { under: "reference" })`. */
  reference?: boolean;
  /** The maximum sequence length in tokens, for memory planning. Default 1,024. */
  longest?: number;
}

/**
 * `renderer` turns prompts and examples into the policy's token ids. Closing the policy frees everything.
 * With `train: false` it can only sample, and has no adapter or optimizer beyond a checkpoint's own.
 */
export function openPolicy(options: PolicyOptions & { train: false }): Promise<OpenedPolicy<Sampler & Closable>>;
export function openPolicy(options: PolicyOptions): Promise<OpenedPolicy<Policy>>;
export async function openPolicy(
  options: PolicyOptions & { train?: boolean },
): Promise<OpenedPolicy<Sampler & Closable>> {
  const {
    signal,
    onProgress,
    local,
    reference = false,
    longest: maxSequenceLength = 1024,
    train = true,
    ...settings
  } = options;
  const { model, seed, format, tuning } = validate(settings, settingsSchema, "openPolicy");
  const { directory, pinnedName: name, checkpoint } = await locateModel(model, options);
  const renderer = await loadRenderer(directory, getTrainingRendererSettings(checkpoint, format, train));
  const { tokenizer, trainedTokens } = renderer;
  const start = { checkpoint: checkpoint?.directory };
  const spec = { directory, name, tokenizer, trainedTokens, tuning, seed, signal, ...start };
  const engine = await new ModelRegistry({ signal, onProgress, local }).getLocalEngine();
  const plan = await engine.planMemory(spec, {
    tuning: train ? tuning : undefined,
    reference,
    maxSequenceLength,
    concurrentSequenceCount: 8,
  });
  engine.setLimits(plan.limits);
  const policy = await (train
    ? engine.openPolicy({ ...spec, reference: reference ? start : undefined })
    : engine.openSampler(spec));
  const closePolicy = policy.close.bind(policy);
  policy.close = () => closePolicy().then(() => engine.close());
  return { policy: makeDisposable(policy), renderer };
}

interface OpenedPolicy<T> {
  policy: T & AsyncDisposable;
  renderer: Renderer;
}
