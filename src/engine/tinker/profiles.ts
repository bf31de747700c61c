// How the servers differ, and which settings each does not support.
import type { Tuning } from "../types.ts";
import type { TinkerSettings } from "./settings.ts";

type OptimizerSetting = "betas" | "weightDecay" | "clipNorm";

export interface ServerProfile {
  /** Whether it divides each sequence's loss by its length, and the gradient by the number of sequences. */
  averagesLoss: boolean;
  /** Whether it recompiles its sampler for each `max_tokens`. */
  compilesPerLength: boolean;
  /** Whether it writes a whole adapter to disk each time that the samplers get new weights. */
  storesSamplerWeights: boolean;
  /** Whether it is known to drop a gradient that is not finite. */
  dropsNonFinite: boolean;
  supportsFullWeights: boolean;
  /** Whether a second adapter, the reference, fits beside the one being trained. */
  supportsSecondAdapter: boolean;
  /** The release of the tinker SDK whose protocol it implements. */
  sdkVersion: string;
  /** The settings that have no effect, and what happens instead. */
  ignoredSettings: Partial<Record<OptimizerSetting, string>>;
}

const SKYRL_SDK_VERSION = "0.25.0";

const describeStartupSetting = (key: string): string =>
  `the server takes trainer.policy.optimizer_config.${key} at its start`;

const SKYRL_FSDP: ServerProfile = {
  averagesLoss: false,
  compilesPerLength: false,
  storesSamplerWeights: false,
  dropsNonFinite: true,
  supportsFullWeights: true,
  supportsSecondAdapter: false,
  sdkVersion: SKYRL_SDK_VERSION,
  ignoredSettings: {
    betas: describeStartupSetting("adam_betas"),
    weightDecay: describeStartupSetting("weight_decay"),
    clipNorm: describeStartupSetting("max_grad_norm"),
  },
};

export const PROFILES: Record<TinkerSettings["server"], ServerProfile> = {
  "skyrl-jax": {
    averagesLoss: true,
    compilesPerLength: true,
    storesSamplerWeights: true,
    dropsNonFinite: false,
    supportsFullWeights: false,
    supportsSecondAdapter: true,
    sdkVersion: SKYRL_SDK_VERSION,
    ignoredSettings: {
      weightDecay: "none is applied, since the server would decay all of its adapters, the reference too",
      clipNorm: "the server never clips",
    },
  },
  "skyrl-fsdp": SKYRL_FSDP,
  "skyrl-megatron": { ...SKYRL_FSDP, supportsSecondAdapter: true, dropsNonFinite: false },
  hosted: {
    averagesLoss: false,
    compilesPerLength: false,
    storesSamplerWeights: false,
    dropsNonFinite: false,
    supportsFullWeights: false,
    supportsSecondAdapter: true,
    sdkVersion: "0.44.1",
    ignoredSettings: {},
  },
};

/** The protocol fixes LoRA's alpha and targets every linear layer. */
const LORA_ALPHA = 32;
const LINEAR_LAYER_COUNT = 7;

interface StageSettings extends Record<OptimizerSetting, unknown> {
  tokenLearningRate?: number;
}

/** The part of a config that a server may not support. */
export interface Recipe {
  tuning: Tuning;
  sft?: StageSettings;
  rl?: StageSettings & { temperature: number; klWeight: number };
}

/** Returns one message for each setting that the server cannot run. */
export function listUnsupportedSettings({ server, reference }: TinkerSettings, { tuning, rl }: Recipe): string[] {
  const { supportsFullWeights, supportsSecondAdapter } = PROFILES[server];
  const isLora = tuning.mode === "lora";
  const errors = [
    !isLora && !supportsFullWeights && `tinker.server=${server} trains adapters only: set tuning.mode=lora`,
    isLora && tuning.alpha !== LORA_ALPHA && `tuning.alpha is always ${LORA_ALPHA} with engine=tinker`,
    isLora &&
      new Set(tuning.targets).size < LINEAR_LAYER_COUNT &&
      "tuning.targets is every linear layer with engine=tinker",
    rl && rl.temperature !== 1 && "rl.temperature must be 1 with engine=tinker, whose trainers take no temperature",
    (rl?.klWeight ?? 0) > 0 &&
      !reference &&
      (isLora ? !supportsSecondAdapter : supportsFullWeights) &&
      `tinker.server=${server} holds one model with tuning.mode=${tuning.mode}, and KL needs two: set tinker.reference, or rl.klWeight=0`,
  ];
  return errors.filter((error) => typeof error === "string");
}

/** One message for each setting that will have no effect. */
export function listIgnoredSettings({ server }: TinkerSettings, recipe: Recipe): string[] {
  const { ignoredSettings, averagesLoss } = PROFILES[server];
  const reasons = { ...ignoredSettings, tokenLearningRate: "tags are plain text, with no embedding rows of their own" };
  return Object.entries(reasons).flatMap(([key, reason]) => {
    const paths = (["sft", "rl"] as const).flatMap((stage) => {
      const value = recipe[stage]?.[key as keyof StageSettings];
      // A server that averages (skyrl-jax) applies no weight decay or clipping, which equals a value of 0.
      return value === undefined || (value === 0 && averagesLoss) ? [] : `${stage}.${key}`;
    });
    return paths.length > 0 ? `On ${server}, ${paths.join(" and ")} will have no effect: ${reason}` : [];
  });
}
