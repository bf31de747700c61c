// Discovers a server's models and which inference server it is.
import { z } from "zod";
import { SettingError } from "../../util/errors.ts";
import { RequestError } from "../http/request-error.ts";
import { RetryingClient } from "./client.ts";
import type { HttpClient } from "./http.ts";
import type { PrefixApi, ServerSettings } from "./settings.ts";

const modelsSchema = z
  .object({ data: z.array(z.object({ id: z.string(), owned_by: z.string().nullish() })).nullable() })
  .transform(({ data }) => data ?? []);

const versionSchema = z.strictObject({ version: z.string() });

/** Servers other than Ollama identify themselves in the `owned_by` field of their model list. */
const API_BY_OWNER = new Map<unknown, PrefixApi>([
  ["vllm", "vllm"],
  ["sglang", "sglang"],
  ["llamacpp", "llama.cpp"],
]);

/** The configured model, or else the Azure deployment in the URL, or else the only one that the server lists. */
export async function resolveModelName(client: RetryingClient, signal?: AbortSignal): Promise<string> {
  const { model, url } = client.settings;
  if (model !== undefined) return model;
  const deployment = new URL(url).pathname.match(/\/openai\/deployments\/([^/]+)/)?.[1];
  if (deployment) return deployment;
  const models = await client.runOrThrow((http) => http.requestJson("models", undefined, modelsSchema), signal);
  if (models.length === 1) return models[0].id;
  const names = models.slice(0, 20).map(({ id }) => JSON.stringify(id));
  if (models.length > names.length) names.push("…");
  throw new SettingError(`${url}: set "model". The server lists ${names.join(", ") || "none"}`);
}

/** Returns undefined for a server that supports only chat completions. */
export async function detectPrefixApi(settings: ServerSettings, signal?: AbortSignal): Promise<PrefixApi | undefined> {
  return new RetryingClient(settings).runOrThrow(detectServerApi, signal);
}

export async function detectServerApi(http: HttpClient): Promise<PrefixApi | undefined> {
  // The route may be missing or forbidden for this key. Other errors are rethrown, so that the caller retries.
  const list = await http.requestJson("models", undefined, z.unknown()).catch((error) => {
    if (!(error instanceof RequestError && (error.kind === "configuration" || error.kind === "permanent"))) throw error;
  });
  const api = API_BY_OWNER.get(modelsSchema.safeParse(list).data?.[0]?.owned_by);
  if (api) return api;
  const version = await http.requestJson("/api/version", undefined, versionSchema).catch((error) => {
    if (!(error instanceof RequestError)) throw error;
  });
  return version ? "ollama" : undefined;
}
