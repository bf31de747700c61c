import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { createZipArchive, ZipEntry } from "node:zlib";
import { onTestFinished } from "vitest";

/** A wheel with random contents at `paths`, and its pin. */
export async function createWheel(project, paths, extraEntries = []) {
  const files = Object.fromEntries(paths.map((path) => [path, randomBytes(20_000)]));
  const entries = Object.entries(files).map(([path, content]) => ZipEntry.createSync(path, content));
  const bytes = await buffer(createZipArchive([...entries, ...extraEntries]));
  const pin = {
    project,
    filename: `${project.replaceAll("-", "_")}-1.0+local-py3-none-any.whl`,
    size: bytes.length,
    sha256: createHash("sha256").update(bytes).digest("hex"),
    extractedSize: 20_000 * paths.length,
  };
  return { pin, bytes, files };
}

/**
 * Serves project pages under /simple/ and wheels under /files/, until the test ends. Set `format` to "html" for PEP 503
 * pages, `filesUrl` to link to another server, and `intercept` to a handler that returns true if it took the request.
 */
export async function startPackageIndex(wheels) {
  const index = {
    origin: "",
    format: "json",
    filesUrl: "../../files",
    intercept: undefined,
    requests: [],
    listFileRequests: () => index.requests.filter(({ path }) => path.startsWith("/files/")),
  };
  const server = createServer((request, response) => {
    const path = decodeURIComponent(request.url.split("?")[0]);
    const { range, authorization } = request.headers;
    index.requests.push({ path, range, authorization });
    const wheel = wheels.find(({ pin }) => [`/simple/${pin.project}/`, `/files/${pin.filename}`].includes(path));
    const isFile = path.startsWith("/files/");
    if (index.intercept?.({ wheel, isFile, request, response })) return;
    if (!wheel) return response.writeHead(404).end();
    if (isFile) return response.writeHead(range ? 206 : 200).end(wheel.bytes.subarray(range?.match(/\d+/)[0] ?? 0));

    const urls = [`other-${wheel.pin.filename}`, wheel.pin.filename].map(
      (filename) => `${index.filesUrl}/${encodeURIComponent(filename)}`,
    );
    if (index.format === "html") {
      const anchors = urls.map((url) => `<a href="${url}#sha256=0" data-requires-python="&gt;=3">wheel</a><br>`);
      return response.writeHead(200, { "content-type": "text/html" }).end(anchors.join("\n"));
    }
    response.writeHead(200, { "content-type": "application/vnd.pypi.simple.v1+json" });
    response.end(JSON.stringify({ files: urls.map((url) => ({ url })) }));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => {
    server.closeAllConnections();
    server.close();
  });
  index.origin = `http://127.0.0.1:${server.address().port}`;
  return index;
}
