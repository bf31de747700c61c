import { existsSync, lstatSync, mkdirSync, readdirSync, readFileSync, utimesSync, writeFileSync } from "node:fs";
import { symlink } from "node:fs/promises";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { getLockPath } from "../../../src/model/hub/cache.ts";
import { downloadHubFiles } from "../../../src/model/hub/resolve.ts";
import { computeSha256, startMockHub } from "./mock-hub.ts";

vi.mock("node:fs/promises", async (importOriginal) => {
  const original = await importOriginal();
  return { ...original, symlink: vi.fn(original.symlink) };
});

const REPO = { type: "model", id: "acme/tiny" } as const;
const BYTES = Buffer.from(Array.from({ length: 6000 }, (_, i) => (i * i) % 251));

async function setUp(partialContent?: Buffer) {
  const hub = await startMockHub();
  const commit = hub.publish(REPO.id, { "w.safetensors": BYTES });
  const blobs = join(hub.cache, "models--acme--tiny/blobs");
  const file = join(blobs, "../snapshots", commit, "w.safetensors");
  mkdirSync(blobs, { recursive: true });
  if (partialContent) writeFileSync(join(blobs, `${computeSha256(BYTES)}.dpwriter.incomplete`), partialContent);
  const download = async (options = {}) => {
    await downloadHubFiles(REPO, ["w.safetensors"], options);
    expect(readFileSync(file).equals(BYTES)).toBe(true);
  };
  const ranges = () => hub.requests.filter(({ server }) => server === "cdn").map(({ range }) => range);
  return { hub, blobs, file, download, ranges };
}

test("an abort rejects with its reason, and the next call resumes, with progress", async () => {
  const { hub, file, download, ranges } = await setUp();
  const controller = new AbortController();
  hub.onLargeFile = (bytes, response) => Boolean(response.writeHead(200).write(bytes.subarray(0, 1000)));
  await expect(download({ signal: controller.signal, onProgress: () => controller.abort("stop") })).rejects.toBe(
    "stop",
  );
  expect(existsSync(file)).toBe(false);

  hub.onLargeFile = undefined;
  const onProgress = vi.fn();
  await download({ onProgress });
  expect(ranges()).toEqual([undefined, "bytes=1000-"]);
  const task = "Downloading w.safetensors";
  expect(onProgress).toHaveBeenLastCalledWith({ type: "progress", task, done: 6000, total: 6000, unit: "bytes" });
});

test("a connection that keeps dropping is resumed for as long as it delivers bytes", async () => {
  const { hub, download, ranges } = await setUp();
  let drop = () => {};
  let sent = 0;
  hub.onLargeFile = (bytes, response) => {
    drop = () => response.destroy();
    sent += 1000;
    return sent < 6000 && Boolean(response.writeHead(sent > 1000 ? 206 : 200).write(bytes.subarray(sent - 1000, sent)));
  };
  await download({ onProgress: () => drop() });
  expect(ranges()).toEqual([undefined, ...[1, 2, 3, 4, 5].map((n) => `bytes=${n}000-`)]);
});

test("an overloaded server is retried", async () => {
  const { hub, download, ranges } = await setUp();
  hub.onLargeFile = (_, response) => ranges().length === 1 && Boolean(response.writeHead(503).end());
  await download();
  expect(ranges()).toHaveLength(2);
});

test("a server that ignores the range still gives the right file", async () => {
  const { hub, download, ranges } = await setUp(BYTES.subarray(0, 1000));
  hub.onLargeFile = (bytes, response) => Boolean(response.end(bytes));
  await download();
  expect(ranges()).toEqual(["bytes=1000-"]);
});

test.each([
  ["complete", BYTES, []],
  ["damaged", Buffer.alloc(1000), ["bytes=1000-", undefined]],
  ["too long", Buffer.alloc(7000), [undefined]],
])("a %s partial download left by an earlier process", async (_, partialContent, expected) => {
  const { blobs, download, ranges } = await setUp(partialContent);
  await download();
  expect(ranges()).toEqual(expected);
  expect(readdirSync(blobs)).toEqual([computeSha256(BYTES)]);
});

test.each([
  ["wrong", (response) => response.end(Buffer.alloc(6000))],
  ["too many", (response) => response.write(Buffer.concat([BYTES, BYTES]))],
])("%s bytes never enter the cache", async (_, send) => {
  const { hub, blobs, file, download } = await setUp();
  hub.onLargeFile = (_, response) => send(response) !== undefined;
  await expect(download()).rejects.toThrow("w.safetensors does not match its checksum");
  expect([existsSync(file), readdirSync(blobs)]).toEqual([false, []]);
});

test("two downloads at once fetch the file once", async () => {
  const { hub, download, ranges } = await setUp();
  let send = () => {};
  const waiting = new Promise<void>((resolve) => {
    send = resolve;
  });
  hub.onLargeFile = (bytes, response) => Boolean(waiting.then(() => response.end(bytes)));
  const onProgress = (event) => event.type === "info" && send();
  await Promise.all([download({ onProgress }), download({ onProgress })]);
  expect(ranges()).toHaveLength(1);
});

test("waiting for another process's lock can be aborted, and a dead process's lock expires", async () => {
  const { download, ranges } = await setUp();
  const lock = getLockPath(REPO, computeSha256(BYTES));
  mkdirSync(lock, { recursive: true });
  const controller = new AbortController();
  await expect(download({ signal: controller.signal, onProgress: () => controller.abort("stop") })).rejects.toBe(
    "stop",
  );
  expect(ranges()).toEqual([]);
  utimesSync(lock, 0, 0);
  await download();
  expect(existsSync(lock)).toBe(false);
});

test("where links are not allowed, the snapshot holds the file", async () => {
  const { blobs, file, download, ranges } = await setUp();
  vi.mocked(symlink).mockRejectedValueOnce(new Error("EPERM"));
  await download();
  await download();
  expect([lstatSync(file).isFile(), readdirSync(blobs), ranges().length]).toEqual([true, [], 1]);
});
