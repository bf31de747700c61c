// Options and argument parsers that several commands share.
import { InvalidArgumentError } from "@commander-js/extra-typings";
import type { EvaluateOptions, ModelJobOptions } from "../index.ts";
import { SettingError } from "../util/errors.ts";
import { isSameOrigin } from "../util/origin.ts";
import type { Api } from "./job.ts";

export const JSON_OPTION = ["--json", "print only the result to stdout, as JSON"] as const;
export const DEVICE_OPTION = [
  "--device <name>",
  "device for local models: auto, cpu, cuda, cuda:N, metal or vulkan (default: auto)",
] as const;
export const API_KEY_OPTION = ["--api-key-env <variable>", "environment variable with the server's API key"] as const;
export const SERVER_MODEL_OPTION = ["--server-model <name>", "model to request, if the server has several"] as const;
export const EQUIVALENCE_TESTS = '"classifier", "embedding" or "judge:MODEL"';

/** The last section of a command's `--help`. Each example is the arguments of one `dpwriter` call. */
export function formatExamples(...examples: string[]): string {
  return ["\nExamples:", ...examples.map((example) => `  dpwriter ${example}`)].join("\n");
}

/** The parser of a repeatable option. */
export function appendValue(value: string, previousValues: string[] = []): string[] {
  return [...previousValues, value];
}

export function parseNumber(text: string): number {
  if (text.trim() === "" || !Number.isFinite(Number(text))) throw new InvalidArgumentError("Expected a number.");
  return Number(text);
}

/** Converts the value of `--device` to the API's `local` option. */
export async function parseDeviceOption(device: string | undefined): Promise<ModelJobOptions["local"]> {
  const { deviceSchema } = await import("../pipeline/internal.ts");
  const { validate } = await import("../util/validation.ts");
  return { device: validate(device, deviceSchema.optional(), "--device") };
}

type NameOrServer = Extract<EvaluateOptions["model"], string | { url: string }>;

/** Converts `URL` or `URL#MODEL` to a server's settings. Returns any other model name unchanged. */
export function parseModel(text: string, apiKeyEnv?: string, concurrency?: number): NameOrServer {
  if (/^[\w.-]+:\d+([/#]|$)/.test(text)) {
    throw new SettingError(`${text}: a server's URL starts with http:// or https://`);
  }
  if (!/^https?:\/\//i.test(text)) return text;
  const [, url, model] = text.match(/^([^#]*)#?(.*)$/s) as string[];
  return { url, model: model || undefined, apiKeyEnv, concurrency };
}

export function parseEquivalence(api: Api, text?: string, apiKeyEnv?: string): EvaluateOptions["equivalence"] {
  if (text === undefined) return undefined;
  if (text === "classifier") return { type: "classifier" };
  if (text === "embedding") return api.DEFAULT_EQUIVALENCE;
  if (text.startsWith("judge:")) return { type: "judge", model: parseModel(text.slice("judge:".length), apiKeyEnv) };
  throw new SettingError(`--equivalence must be ${EQUIVALENCE_TESTS}; received "${text}"`);
}

/** The URL in a value of `--model`, `--judge`, `--embedder` or `--equivalence`, if it names a server. */
function getServerUrl(flagValue: unknown): string | undefined {
  const model = typeof flagValue === "string" ? parseModel(flagValue.replace(/^judge:/, "")) : undefined;
  return typeof model === "object" ? model.url : undefined;
}

/** Whether both flag values name servers, and their origins differ. One key flag must not apply to both. */
export function haveDifferentOrigins(leftFlagValue: unknown, rightFlagValue: unknown): boolean {
  const [leftUrl, rightUrl] = [leftFlagValue, rightFlagValue].map(getServerUrl);
  return leftUrl !== undefined && rightUrl !== undefined && !isSameOrigin(leftUrl, rightUrl);
}
