import { once } from "node:events";
import http from "node:http";
import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { openChatServer } from "../../src/clients/openai/chat.ts";
import { serverSchema } from "../../src/clients/openai/settings.ts";
import { TinkerTransport } from "../../src/engine/tinker/transport.ts";
import { listHubFiles } from "../../src/model/hub/resolve.ts";
import { fetchWithProxy, getProxyEnv } from "../../src/util/proxy.ts";
import { createChatRequest } from "../clients/openai/helpers.ts";
import { setUpMockServer } from "../clients/openai/mock-server.ts";
import { startMockHub } from "../model/hub/mock-hub.ts";

afterEach(() => vi.unstubAllEnvs());

/** A proxy that forwards every plain request to the loopback server at `targetUrl`, and rejects every tunnel. */
async function startProxy(targetUrl: string) {
  const requests: { url: string; headers: http.IncomingHttpHeaders }[] = [];
  const server = http.createServer((request, response) => {
    const { url, method, headers } = request;
    requests.push({ url, headers });
    const { pathname, search } = new URL(url);
    const forwarded = http.request(new URL(pathname + search, targetUrl), { method, headers, agent: false }, (reply) =>
      reply.pipe(response.writeHead(reply.statusCode, reply.headers)),
    );
    request.pipe(forwarded);
  });
  server.on("connect", ({ url, headers }, socket) => {
    requests.push({ url, headers });
    socket.end("HTTP/1.1 403 Forbidden\r\n\r\n");
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => server.close().closeAllConnections());
  const address = `user:password@127.0.0.1:${server.address().port}`;
  for (const name of ["http_proxy", "https_proxy", "no_proxy", "NO_PROXY"]) vi.stubEnv(name, undefined);
  vi.stubEnv("HTTP_PROXY", address).stubEnv("HTTPS_PROXY", `http://${address}`);
  return requests;
}

test("model servers and Tinker are reached through the proxy", async () => {
  const requests = await startProxy((await setUpMockServer(() => "fine")).url);
  const settings = serverSchema.parse({ url: "http://server.invalid" });
  expect(await (await openChatServer(settings)).ask(createChatRequest("hi"))).toEqual({ value: "fine" });
  const transport = new TinkerTransport(settings);
  onTestFinished(() => transport.close());
  expect((await transport.send({ path: "healthz", body: {} })).status).toBe(200);
  expect(requests.at(-1)).toMatchObject({
    url: "http://server.invalid/api/v1/healthz",
    headers: { "proxy-authorization": `Basic ${btoa("user:password")}` },
  });
});

test("the hub is reached through the proxy, and the program's own agent is unchanged", async () => {
  const hub = await startMockHub();
  const commit = hub.publish("acme/tiny", { "a.txt": "a" });
  await startProxy(hub.url);
  vi.stubEnv("HF_ENDPOINT", "http://hub.invalid");
  const { globalAgent } = http;
  expect(await listHubFiles({ type: "model", id: "acme/tiny" })).toMatchObject({ commit });
  expect(http.globalAgent).toBe(globalAgent);
});

test("an https URL is tunnelled, so the proxy does not see the key", async () => {
  const requests = await startProxy((await setUpMockServer(() => "fine")).url);
  vi.stubEnv("TEST_KEY", "secret-key");
  const settings = serverSchema.parse({ url: "https://server.invalid", apiKeyEnv: "TEST_KEY" });
  const error = await openChatServer(settings).catch((error) => error);
  expect(error.message).toContain("403");
  expect(error.message).not.toContain("password");
  await expect(fetchWithProxy("https://hub.invalid", { headers: { authorization: "secret-key" } })).rejects.toThrow();
  expect(requests.map(({ url }) => url)).toEqual(["server.invalid:443", "hub.invalid:443"]);
  expect(JSON.stringify(requests)).not.toContain("secret-key");
});

test("loopback servers bypass the proxy", async () => {
  const server = await setUpMockServer(() => "fine");
  const requests = await startProxy(server.url);
  vi.stubEnv("NO_PROXY", "corp.invalid");
  expect(await (await openChatServer(server.settings())).ask(createChatRequest("hi"))).toEqual({ value: "fine" });
  expect((await fetchWithProxy(`${server.url}/models`)).status).toBe(200);
  expect(requests).toEqual([]);
  expect(getProxyEnv().no_proxy).toMatch(/^corp\.invalid,\.corp\.invalid,/);
});

test.runIf(process.platform === "linux")(
  "a model server at any address in 127.0.0.0/8 bypasses the proxy",
  async () => {
    const server = http.createServer((_, response) => response.writeHead(401).end());
    await once(server.listen(0, "127.0.1.1"), "listening");
    onTestFinished(() => server.close().closeAllConnections());
    const requests = await startProxy((await setUpMockServer(() => "fine")).url);
    const settings = serverSchema.parse({ url: `http://127.0.1.1:${server.address().port}` });
    await expect(openChatServer(settings)).rejects.toThrow("HTTP 401");
    expect(requests).toEqual([]);
  },
);

test("a malformed proxy URL is rejected without being quoted", () => {
  vi.stubEnv("https_proxy", "http://user:secret@proxy:port");
  expect(getProxyEnv).toThrow(/^HTTPS_PROXY must be a URL, such as \S+$/);
});
