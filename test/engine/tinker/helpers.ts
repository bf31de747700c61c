import { onTestFinished } from "vitest";
import { TinkerEngine } from "../../../src/engine/tinker/engine.ts";
import { tinkerSchema } from "../../../src/engine/tinker/settings.ts";
import { writeTinyModel } from "../../tiny-model.ts";
import { createTinyConfig } from "../../tiny-task.ts";
import { createPolicySpec } from "../conformance.ts";
import { startSimulator } from "./simulator.js";

export const spec = await createPolicySpec(await writeTinyModel());
export const REQUEST = { prefix: [5], seeds: [1], temperature: 1, maxTokens: 4, stops: [2] };

/** Starts a simulator with `options` and an engine with `settings`, both closed when the test ends. */
export async function setUpEngine(options = {}, settings = {}) {
  const server = await startSimulator({ model: spec.name, ...options });
  const profile = options.hosted ? "hosted" : "skyrl-megatron";
  const tinker = { url: server.url, server: profile, backoffSeconds: 0, ...settings };
  const engine = new TinkerEngine(tinkerSchema.parse(tinker));
  onTestFinished(() => engine.close().then(server.close));
  const getCalls = (path: string) => server.calls.filter((call) => call.path === path);
  return { server, engine, tinker, getCalls };
}

/** Like `setUpEngine`, with the config of a cold start on that simulator. */
export async function setUpRun(options = {}, overrides = {}) {
  const config = await createTinyConfig({
    rl: undefined,
    sft: { steps: 2 },
    limits: { responseTokens: 512 },
    ...overrides,
  });
  const context = await setUpEngine({ model: config.model, ...options });
  return { ...context, config: { ...config, engine: "tinker", tinker: context.tinker } };
}
