import { createHash } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, type RequestListener, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { onTestFinished, vi } from "vitest";
import { createTestDirectory, toBuffer } from "../scratch.ts";

interface RepoOptions {
  type?: "model" | "dataset";
  branch?: string;
  /** Only requests that carry `MOCK_TOKEN` may read such a repository. */
  access?: "gated" | "private";
}

export interface MockHub {
  url: string;
  /** HF_HOME, and the cache inside it. */
  home: string;
  cache: string;
  /** Every request so far. Large files are redirected to a second origin, the CDN. */
  requests: { server: "hub" | "cdn"; url: string; authorization?: string; range?: string }[];
  /** Commits the files (text, bytes, or objects as JSON) to a branch, and returns the commit. */
  publish(id: string, files: Record<string, string | object>, options?: RepoOptions): string;
  /** Set this to intercept the download of a large file; return true if the response is handled. */
  onLargeFile?: (bytes: Buffer, response: ServerResponse, request: IncomingMessage) => boolean;
  /** Set this to intercept a request to the hub's own origin; return true once the response is sent. */
  onRequest?: (request: IncomingMessage, response: ServerResponse) => boolean;
  /** Stops listening, as if the network were down. */
  close(): void;
}

export const MOCK_TOKEN = "hf_mockToken";
const PAGE_SIZE = 4;
const UNSET_VARIABLES = [
  "HF_HUB_CACHE",
  "HUGGINGFACE_HUB_CACHE",
  "HF_HUB_OFFLINE",
  "TRANSFORMERS_OFFLINE",
  "HF_TOKEN",
].concat(["HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"]);

const isLarge = (path: string) => /\.(safetensors|parquet)$/.test(path);
export const computeSha256 = (bytes: Buffer) => createHash("sha256").update(bytes).digest("hex");
export const computeGitHash = (bytes: Buffer) =>
  createHash("sha1").update(`blob ${bytes.length}\0`).update(bytes).digest("hex");

/** Starts a hub on loopback and points the HF_* variables at it and at an empty cache, for the current test. */
export async function startMockHub(): Promise<MockHub> {
  const repos = new Map<string, RepoOptions & { refs: Map<string, string> }>();
  const commits = new Map<string, Map<string, Buffer>>();
  const blobs = new Map<string, Buffer>();

  const cdn = await listen((request, response) => {
    recordRequest("cdn", request);
    const bytes = blobs.get(request.url.slice(1));
    if (!hub.onLargeFile?.(bytes, response, request)) sendRange(bytes, request, response);
  });

  const main = await listen((request, response) => {
    recordRequest("hub", request);
    if (hub.onRequest?.(request, response)) return;
    const sendError = (status: number, code: string) => response.writeHead(status, { "x-error-code": code }).end();
    const url = new URL(request.url, hub.url);
    const route = /^(?:\/api)?(?:\/(model|dataset)s)?\/([^/]+\/[^/]+)\/(revision|tree|resolve)\/([^/]+)\/?(.*)$/;
    const [, type = "model", id, action, revision, path] = url.pathname.match(route) ?? [];
    const { authorization } = request.headers;
    const isAuthenticated = authorization === `Bearer ${MOCK_TOKEN}`;
    if (authorization && !isAuthenticated) {
      return response.writeHead(401, { "x-error-message": "Invalid credentials in Authorization header" }).end();
    }
    const repo = repos.get(`${type}/${id}`);
    if (!repo || (repo.access === "private" && !isAuthenticated))
      return sendError(isAuthenticated ? 404 : 401, "RepoNotFound");
    const commit = repo.refs.get(decodeURIComponent(revision)) ?? revision;
    const files = commits.get(commit);
    if (!files) return sendError(404, "RevisionNotFound");
    const isDenied = repo.access === "gated" && !isAuthenticated;

    if (action === "revision") return response.end(JSON.stringify({ id, sha: commit }));
    if (action === "tree") {
      const entries = listEntries(files, isDenied);
      const end = Number(url.searchParams.get("cursor")) + PAGE_SIZE;
      // As a mirror's may, the link names another origin.
      if (end < entries.length) response.setHeader("link", `<${cdn.url}${url.pathname}?cursor=${end}>; rel="next"`);
      return response.end(JSON.stringify(entries.slice(end - PAGE_SIZE, end)));
    }
    if (isDenied) return sendError(401, "GatedRepo");
    const bytes = files.get(decodeURIComponent(path));
    if (!bytes) return sendError(404, "EntryNotFound");
    if (!isLarge(path)) return sendRange(bytes, request, response);
    blobs.set(computeSha256(bytes), bytes);
    response.writeHead(302, { location: `${cdn.url}/${computeSha256(bytes)}` }).end();
  });

  function recordRequest(server: "hub" | "cdn", { url, headers: { authorization, range } }: IncomingMessage) {
    hub.requests.push({ server, url, authorization, range });
  }

  const home = createTestDirectory();
  const hub: MockHub = {
    url: main.url,
    home,
    cache: join(home, "hub"),
    requests: [],
    publish(id, files, { type = "model", branch = "main", access } = {}) {
      const commit = computeGitHash(Buffer.from(`${id} ${commits.size}`));
      commits.set(commit, new Map(Object.entries(files).map(([path, content]) => [path, toBuffer(content)])));
      const refs = new Map(repos.get(`${type}/${id}`)?.refs).set(branch, commit);
      repos.set(`${type}/${id}`, { access, refs });
      return commit;
    },
    close() {
      main.close();
      cdn.close();
    },
  };

  for (const name of UNSET_VARIABLES) vi.stubEnv(name, undefined);
  vi.stubEnv("HF_HOME", home);
  vi.stubEnv("HF_ENDPOINT", hub.url);
  onTestFinished(() => {
    hub.close();
    vi.unstubAllEnvs();
  });
  return hub;
}

async function listen(handler: RequestListener) {
  const server = createServer(handler).listen(0, "127.0.0.1");
  await once(server, "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  return { url, close: () => server.close().closeAllConnections() };
}

function listEntries(files: Map<string, Buffer>, masksHashes: boolean) {
  const directories = new Set([...files.keys()].filter((path) => path.includes("/")).map((path) => path.split("/")[0]));
  return [
    ...[...directories].map((path) => ({ type: "directory", path, size: 0, oid: computeGitHash(Buffer.from(path)) })),
    ...[...files].map(([path, bytes]) => {
      const lfs = { oid: masksHashes ? "*".repeat(64) : computeSha256(bytes), size: bytes.length };
      return { type: "file", path, size: bytes.length, oid: computeGitHash(bytes), ...(isLarge(path) && { lfs }) };
    }),
  ];
}

function sendRange(bytes: Buffer, request: IncomingMessage, response: ServerResponse) {
  const start = Number(request.headers.range?.match(/\d+/)[0] ?? 0);
  if (start > 0) response.writeHead(206, { "content-range": `bytes ${start}-${bytes.length - 1}/${bytes.length}` });
  response.end(bytes.subarray(start));
}
