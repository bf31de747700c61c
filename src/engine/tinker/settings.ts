// The config's `tinker` section. The config loads this file, so it imports nothing heavy.
import { z } from "zod";
import { serverSchema } from "../../clients/openai/settings.ts";

const { shape } = serverSchema;
/** The default backoff delays add up to ten minutes, which covers a server restart. */
const retries = shape.retries.unwrap().default(15);

export const tinkerSchema = z.strictObject({
  /** Without its /api/v1. */
  url: shape.url,
  /** The servers share a protocol but compute gradients differently, and do not identify themselves. */
  server: z.enum(["skyrl-jax", "skyrl-fsdp", "skyrl-megatron", "hosted"]),
  /** The server's name for the base model. Default: the id or path in `model`. */
  model: shape.model,
  apiKeyEnv: shape.apiKeyEnv,
  /** The maximum number of concurrent sampling requests. The paper's step has 128 × 8. */
  concurrency: shape.concurrency.unwrap().default(1024),
  retries,
  backoffSeconds: shape.backoffSeconds,
  stallSeconds: shape.stallSeconds,
  /** A vLLM that serves the cold-started model, for the KL term. */
  reference: serverSchema.extend({ retries }).optional(),
});

export type TinkerSettings = z.output<typeof tinkerSchema>;
