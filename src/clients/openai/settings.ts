// The config section of any OpenAI-compatible server. The config loads this file, so it imports nothing heavy.
import { z } from "zod";

const urlSchema = z
  .url({ protocol: /^https?$/, error: "expected an address such as http://localhost:8000/v1", abort: true })
  .refine((text) => {
    const { username, password, searchParams } = new URL(text);
    return !username && !password && searchParams.keys().every((name) => name === "api-version");
  }, "a URL is saved with the run, so it may hold no credentials and no query but api-version: name the key's variable in apiKeyEnv");

export const serverSchema = z.strictObject({
  /** The API's base, such as https://api.openai.com/v1. /v1 is appended to a URL without a path. */
  url: urlSchema,
  /** Optional if the server lists exactly one model. */
  model: z.string().min(1).optional(),
  /** Upper case only, which also rejects a pasted key. OpenAI's own host gets OPENAI_API_KEY by default. */
  apiKeyEnv: z
    .string()
    .regex(/^[A-Z_][A-Z0-9_]*$/, "expected the name of an environment variable, such as MY_API_KEY, never the key")
    .optional(),
  /** The maximum number of concurrent requests. */
  concurrency: z.int().min(1).max(4096).default(8),
  /** The number of retries after a rate limit, a server error or a connection failure. */
  retries: z.int().min(0).max(100).default(6),
  /** The first retry delay. It doubles with each retry, unless the server requests a delay. */
  backoffSeconds: z.number().min(0).max(60).default(1),
  /** The socket idle timeout, after which a request is retried. */
  stallSeconds: z.number().positive().max(86_400).default(600),
  /** Per million tokens, in any one currency. */
  prices: z.strictObject({ prompt: z.number().min(0), completion: z.number().min(0) }).optional(),
  /** Fields that are added to each request and override ours. A null value removes the field. */
  extraBody: z.record(z.string(), z.json()).default({}),
});

export type ServerSettings = z.output<typeof serverSchema>;

/** Servers that continue a raw prefix. */
export const prefixApiSchema = z.enum(["vllm", "sglang", "llama.cpp", "ollama"]);
export type PrefixApi = z.output<typeof prefixApiSchema>;

export const rewardServerSchema = serverSchema.extend({ api: z.enum(["vllm", "sglang"]) });
export type RewardServerSettings = z.output<typeof rewardServerSchema>;
