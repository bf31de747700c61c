import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { fetchFile } from "../../../src/model/hub/client.ts";
import { downloadHubFiles } from "../../../src/model/hub/resolve.ts";
import { parseRetryDelay } from "../../../src/util/retry.ts";
import { startMockHub } from "./mock-hub.ts";

const REPO = { type: "model", id: "acme/tiny" } as const;
const WEIGHTS = "0123456789".repeat(10);

async function startHub() {
  const hub = await startMockHub();
  const commit = hub.publish(REPO.id, { "w.safetensors": WEIGHTS, a: "", b: "", c: "", d: "" });
  const download = async (options = {}) =>
    readFileSync(join(await downloadHubFiles(REPO, ["w.safetensors"], options), "w.safetensors"), "utf8");
  return { hub, commit, download };
}

test.each([429, 503])("every kind of request is retried after HTTP %d", async (status) => {
  const { hub, download } = await startHub();
  const failedUrls = new Set();
  hub.onRequest = ({ url }, response) => {
    if (failedUrls.has(url)) return false;
    failedUrls.add(url);
    return Boolean(response.writeHead(status, { "retry-after": "0" }).end());
  };
  expect(await download()).toBe(WEIGHTS);
  // The revision, two pages of the tree, and the file.
  expect(failedUrls.size).toBe(4);
});

test.each([{ "retry-after": "2" }, { ratelimit: '"api";r=0;t=1' }])("%j delays the retry", async (headers) => {
  const { hub, download } = await startHub();
  const requestTimes = [];
  hub.onRequest = (_, response) =>
    requestTimes.push(performance.now()) === 1 && Boolean(response.writeHead(429, headers).end());
  const messages = [];
  await download({ onProgress: (event) => event.type === "info" && messages.push(event.message) });
  expect(requestTimes[1] - requestTimes[0]).toBeGreaterThan(1900);
  expect(messages).toEqual([expect.stringMatching(/HTTP 429. Retrying in 2 s/)]);
});

test("RateLimit requests a delay only for an exhausted quota", () => {
  expect(parseRetryDelay({ ratelimit: '"api";r=12;t=55' })).toBeUndefined();
  expect(parseRetryDelay({ ratelimit: '"api";r=12;t=200, "resolvers"; r=0; t=55' })).toBe(56_000);
});

test("retries end after five, at a delay of hours, or at an abort", async () => {
  const { hub, download } = await startHub();
  let retryAfter = "0";
  hub.onRequest = (_, response) => Boolean(response.writeHead(429, { "retry-after": retryAfter }).end());
  await expect(download()).rejects.toThrow("HTTP 429");
  expect(hub.requests).toHaveLength(6);
  retryAfter = "7200";
  await expect(download()).rejects.toThrow("try again in 120 minutes");
  retryAfter = "600";
  const controller = new AbortController();
  await expect(download({ signal: controller.signal, onProgress: () => controller.abort("stop") })).rejects.toBe(
    "stop",
  );
});

test("a file over 50 GB is requested in bounded ranges", async () => {
  const { hub, commit } = await startHub();
  hub.onLargeFile = (_, response) => Boolean(response.writeHead(206).end());
  for (const start of [0, 60e9 - 10]) await fetchFile(REPO, { commit, path: "w.safetensors", size: 60e9, start });
  const ranges = hub.requests.filter(({ server }) => server === "cdn").map(({ range }) => range);
  expect(ranges).toEqual(["bytes=0-67108863", "bytes=59999999990-59999999999"]);
});

test("consecutive ranges are joined into the file", async () => {
  const { hub, download } = await startHub();
  hub.onLargeFile = (bytes, response, { headers }) => {
    const start = Number(headers.range?.match(/\d+/)[0] ?? 0);
    return Boolean(response.writeHead(206).end(bytes.subarray(start, start + 7)));
  };
  expect(await download()).toBe(WEIGHTS);
  expect(hub.requests.filter(({ server }) => server === "cdn")).toHaveLength(15);
});
