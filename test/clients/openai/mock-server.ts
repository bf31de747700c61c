// A scriptable OpenAI-compatible server on loopback.
//
//   const server = await mockServer(({ index, prompt }) => (index === 0 ? failure(429) : `You said ${prompt}`));
//   const chat = await openChatServer(server.settings());
import { once } from "node:events";
import { createServer, type IncomingHttpHeaders, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { onTestFinished } from "vitest";
import type { z } from "zod";
import { serverSchema } from "../../../src/clients/openai/settings.ts";
import { PROBE_TEXT } from "../../../src/clients/openai/weights-probe.ts";

export interface MockRequest {
  /** Counts the requests that reach the script, from 0. */
  index: number;
  path: string;
  headers: IncomingHttpHeaders;
  // biome-ignore lint/suspicious/noExplicitAny: scripts read whichever fields they expect.
  body: any;
  /** The last message of a chat, else "". */
  prompt: string;
  /** When it arrived, by `performance.now()`. */
  arrivalTime: number;
}

export interface MockResponse {
  status?: number;
  headers?: Record<string, string>;
  json?: unknown;
  /** Server-sent events. Strings are sent as they are, anything else as JSON. */
  events?: unknown[];
  /** The body, a write for each item. */
  raw?: (string | Uint8Array)[];
  /** Instead of ending the response: "drop" destroys the connection, and "stall" leaves it idle. */
  end?: "drop" | "stall";
}

/** A string is streamed as a chat reply. */
export type MockHandler = (request: MockRequest) => string | MockResponse | Promise<string | MockResponse>;

export interface MockOptions {
  /** What GET /v1/models lists. With null, the script answers that route too. */
  models?: string[] | null;
  /** "vllm", "sglang", "llamacpp" or, for Ollama, "library" make it imitate that server. */
  ownedBy?: string;
  /** Default: any free port. */
  port?: number;
  /** Answers the requests that identify the server's weights, which never reach the script. */
  onProbe?: (request: Pick<MockRequest, "path" | "body">) => MockResponse;
}

/** A reply to a probe on any route. `value` stands for the weights: it is the log-probability, vector and digest. */
export function createProbeResponse(value: number, content = "Once"): MockResponse {
  const choices = [{ message: { content }, logprobs: { content: [{ token: content, logprob: -value }] } }];
  const data = [{ embedding: [value], probs: [value] }];
  return { json: { choices, data, models: [{ name: "mock:latest", digest: `${value}` }] } };
}

/** A streamed chat reply, a word at a time, that reports 10 prompt tokens and a token for each word. */
export function createChatEvents(reply: string, finishReason = "stop"): unknown[] {
  const words = reply.match(/\s*\S+|\s+/g) ?? [];
  return [
    { choices: [{ index: 0, delta: { role: "assistant", content: null }, finish_reason: null }] },
    ...words.map((content) => ({ choices: [{ index: 0, delta: { content }, finish_reason: null }] })),
    { choices: [{ index: 0, delta: {}, finish_reason: finishReason }] },
    { choices: [], usage: { prompt_tokens: 10, completion_tokens: words.length } },
    "[DONE]",
  ];
}

export function createErrorResponse(
  status: number,
  message = "It went wrong",
  headers?: Record<string, string>,
): MockResponse {
  return { status, headers, json: { error: { message } } };
}

export function createEmbeddingResponse(vectors: number[][]): MockResponse {
  const data = vectors.map((embedding, index) => ({ index, embedding }));
  return { json: { data, usage: { prompt_tokens: vectors.length } } };
}

/** The caller closes it. */
export async function startMockServer(script: MockHandler, options: MockOptions = {}) {
  const { models = ["mock"], ownedBy = "test", port = 0, onProbe = () => createProbeResponse(1) } = options;
  const requests: MockRequest[] = [];
  const load = { now: 0, peak: 0, connections: 0 };

  const server = createServer(async (incoming, response) => {
    const { url: path = "", headers } = incoming;
    if (models && path === "/v1/models") {
      return respond(response, { json: { data: models.map((id) => ({ id, owned_by: ownedBy })) } });
    }
    if (path === "/api/version") {
      return respond(response, ownedBy === "library" ? { json: { version: "0.24.0" } } : createErrorResponse(404));
    }
    const body = JSON.parse((await text(incoming).catch(() => "")) || "{}");
    if (path === "/api/tags" || JSON.stringify(body).includes(PROBE_TEXT)) {
      return respond(response, onProbe({ path, body }));
    }
    const prompt = body.messages?.at(-1)?.content ?? "";
    const request = { index: requests.length, path, headers, body, prompt, arrivalTime: performance.now() };
    requests.push(request);
    load.peak = Math.max(load.peak, ++load.now);
    response.on("close", () => load.now--);
    const result = await script(request);
    await respond(response, typeof result === "string" ? { events: createChatEvents(result) } : result);
  });
  server.on("connection", () => load.connections++);
  await once(server.listen(port, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}/v1`;

  return {
    url,
    requests,
    /** The current and the peak number of open requests, and the number of connections. */
    load,
    /** Settings for this server, with a back-off of one millisecond. */
    settings: (overrides: Partial<z.input<typeof serverSchema>> = {}) =>
      serverSchema.parse({ url, backoffSeconds: 0.001, ...overrides }),
    async close() {
      const closed = new Promise((resolve) => server.close(resolve));
      server.closeAllConnections();
      await closed;
    },
  };
}

/** Closed when the current test ends. */
export async function setUpMockServer(script: MockHandler, options?: MockOptions) {
  const server = await startMockServer(script, options);
  onTestFinished(server.close);
  return server;
}

async function respond(response: ServerResponse, { status = 200, headers, json, events, raw, end }: MockResponse) {
  response.writeHead(status, { "content-type": events ? "text/event-stream" : "application/json", ...headers });
  const stream = events?.map((event) => `data: ${typeof event === "string" ? event : JSON.stringify(event)}\n\n`);
  for (const part of raw ?? stream ?? (json === undefined ? [] : [JSON.stringify(json)])) {
    await new Promise((resolve) => response.write(part, resolve));
  }
  if (end === "drop") response.destroy();
  else if (end !== "stall") response.end();
}
