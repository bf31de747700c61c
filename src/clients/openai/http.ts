// JSON requests and event streams of an OpenAI-compatible server. Every failure is a `RequestError`.
// This is the client's only file that reads the API key.
import { text } from "node:stream/consumers";
import { z } from "zod";
import { SettingError } from "../../util/errors.ts";
import { splitLines } from "../../util/lines.ts";
import { parseRetryDelay } from "../../util/retry.ts";
import { classifyHttpError, extractErrorMessage, RequestError, redactSecrets } from "../http/request-error.ts";
import { HttpTransport } from "../http/transport.ts";
import type { ServerSettings } from "./settings.ts";

/** Fields that are null or undefined are not sent. */
export type RequestBody = Record<string, unknown>;

/**
 * A relative `path` ("models") is resolved against the base URL, and an absolute one ("/tokenize") replaces its /v1.
 */
export interface HttpClient {
  /** Sends a POST request, or a GET request if `body` is undefined. */
  requestJson<T>(path: string, body: RequestBody | undefined, schema: z.ZodType<T>): Promise<T>;
  /** Yields server-sent events or NDJSON lines. A response that is not streamed is one event. */
  streamEvents<T>(path: string, body: RequestBody, schema: z.ZodType<T>): AsyncGenerator<T>;
}

const OPENAI_ORIGIN = "https://api.openai.com";
/** Bounds the memory that an endless response can use. */
const MAX_RESPONSE_CHARACTERS = 2 ** 27;
const errorSchema = z.object({ error: z.union([z.string(), z.object({ code: z.unknown().optional() })]) });

export function getBaseUrl(url: string): string {
  const { origin, pathname } = new URL(url);
  return origin + (pathname.replace(/(\/chat\/completions|\/embeddings)?\/*$/, "") || "/v1");
}

export function readApiKey({ url, apiKeyEnv }: ServerSettings): string | undefined {
  const variable = apiKeyEnv ?? (new URL(url).origin === OPENAI_ORIGIN ? "OPENAI_API_KEY" : undefined);
  if (variable === undefined) return undefined;
  const key = process.env[variable]?.trim();
  if (!key) throw new SettingError(`${url} needs a key, but the environment variable ${variable} is not set`);
  if (/[^!-~]/.test(key)) throw new SettingError(`The key in ${variable} contains whitespace or a non-ASCII character`);
  return key;
}

/** Azure's URLs with `api-version` take an API key in `api-key`, and a Microsoft Entra token (a JWT) as a bearer. */
function createAuthHeaders(url: URL, key: string): Record<string, string> {
  const isAzureKey = url.searchParams.has("api-version") && !/^eyJ[\w-]*\.[\w-]+\./.test(key);
  return { authorization: `Bearer ${key}`, ...(isAzureKey && { "api-key": key }) };
}

/** Reads the API key once. Returns a factory of clients whose requests abort with `signal`. */
export function createHttpClientFactory(settings: ServerSettings): (signal: AbortSignal) => HttpClient {
  const baseUrl = getBaseUrl(settings.url);
  const key = readApiKey(settings);
  const serverUrl = new URL(settings.url);
  const headers = { "content-type": "application/json", ...(key && createAuthHeaders(serverUrl, key)) };
  // Idle sockets are closed after 5 s, as by Node's global agent.
  const transport = new HttpTransport(settings.stallSeconds, { timeout: 5000 });
  const redact = (message: string): string => redactSecrets(message, [key]);

  async function* requestPayloads(
    path: string,
    body: RequestBody | undefined,
    signal: AbortSignal,
  ): AsyncGenerator<string> {
    const url = path.startsWith("/") ? baseUrl.replace(/\/v1$/, "") + path : `${baseUrl}/${path}`;
    const json = body && JSON.stringify(Object.fromEntries(Object.entries(body).filter(([, value]) => value !== null)));
    const request = { method: body ? "POST" : "GET", headers, body: json, signal };
    using response = await transport.send(new URL(url + serverUrl.search), request);
    const { status } = response;
    const { location, "content-type": contentType = "" } = response.headers;
    const chunks = response.readText(MAX_RESPONSE_CHARACTERS);
    if (status >= 300) {
      // A redirect is not followed, because that would send the key to another URL.
      const errorBody = location ? `moved to ${location}` : await text(chunks);
      const hint = status === 401 && !key ? " (no key was sent: set apiKeyEnv, or its flag, for this url)" : "";
      const message = `HTTP ${status} from ${path}: ${redact(extractErrorMessage(errorBody))}${hint}`;
      throw new RequestError(classifyHttpError(status, errorBody), message, parseRetryDelay(response.headers));
    }
    if (contentType.includes("html")) throw new RequestError("configuration", `${path} is a web page, not an API`);
    if (/event-stream|ndjson/.test(contentType)) yield* readEventPayloads(chunks);
    else yield await text(chunks);
  }

  function parsePayload<T>(payload: string, schema: z.ZodType<T>): T {
    let value: unknown;
    try {
      value = JSON.parse(payload);
    } catch {
      throw new RequestError("transient", `the response is not JSON: ${redact(payload)}`);
    }
    // After a 200 status, an error can only arrive as an event.
    const error = (value as RequestBody | null)?.error ? errorSchema.safeParse(value).data?.error : undefined;
    if (error) {
      const code = typeof error === "string" ? Number.NaN : Number(error.code);
      throw new RequestError(
        classifyHttpError(code >= 400 && code < 600 ? code : 500, payload),
        redact(extractErrorMessage(payload)),
      );
    }
    const result = schema.safeParse(value);
    if (result.success) return result.data;
    throw new RequestError("transient", `the response has an unexpected shape: ${redact(payload)}`);
  }

  return (signal) => ({
    async requestJson<T>(path: string, body: RequestBody | undefined, schema: z.ZodType<T>): Promise<T> {
      return parsePayload(await text(requestPayloads(path, body, signal)), schema);
    },
    async *streamEvents<T>(path: string, body: RequestBody, schema: z.ZodType<T>): AsyncGenerator<T> {
      for await (const payload of requestPayloads(path, body, signal)) yield parsePayload(payload, schema);
    },
  });
}

/** Skips SSE comments, event names and the final [DONE]. */
async function* readEventPayloads(chunks: AsyncIterable<string>): AsyncGenerator<string> {
  for await (const line of splitLines(chunks)) {
    if (!/^(data:|\{)/.test(line)) continue;
    const payload = line.replace(/^data:/, "").trim();
    if (payload && payload !== "[DONE]") yield payload;
  }
}
