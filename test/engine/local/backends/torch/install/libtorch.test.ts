import { spawn } from "node:child_process";
import { once } from "node:events";
import {
  existsSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { join, relative } from "node:path";
import { inspect } from "node:util";
import { ZipEntry } from "node:zlib";
import * as fc from "fast-check";
import { afterEach, describe, expect, test, vi } from "vitest";
import {
  findInstalledLibtorch,
  getDownloadBytes,
  locateLibtorch,
} from "../../../../../../src/engine/local/backends/torch/install/locate.ts";
import { parseProjectLinks } from "../../../../../../src/engine/local/backends/torch/install/package-index.ts";
import { expectError } from "../../../../../expect-error.ts";
import { createTestDirectory } from "../../../../../model/scratch.ts";
import { createWheel, startPackageIndex } from "./mock-package-index.ts";

const pins = vi.hoisted(() => ({}));
vi.mock("../../../../../../src/engine/local/backends/torch/install/pins.json", () => ({ default: pins }));

const PLATFORM_NAME = `${process.platform}-${process.arch}`;
const PARTIAL_SIZE = 10_000;
const TORCH_PATHS = [
  "torch/lib/libtorch_cpu.so",
  "torch/lib/libtorch_cuda.so",
  "torch-1.0.dist-info/licenses/third_party/zlib/README",
];

afterEach(() => {
  vi.unstubAllEnvs();
  vi.restoreAllMocks();
});

/** An empty cache, and a mock index that serves a pinned build of three wheels. */
async function createFixture(extraTorchEntries = []) {
  const torch = await createWheel("torch", TORCH_PATHS, extraTorchEntries);
  const runtime = await createWheel("nvidia-cuda-runtime", ["nvidia/cu13/lib/libcudart.so.13"]);
  const cublas = await createWheel("nvidia-cublas", ["nvidia/cu13/lib/libcublas.so.13.4", "nvidia/cu13/LICENSE.txt"]);
  const wheels = [torch, runtime, cublas];
  pins[PLATFORM_NAME] = { torchVersion: "1.0", cpuWheels: [torch.pin, runtime.pin], cudaWheels: [cublas.pin] };
  const index = await startPackageIndex(wheels);
  const cacheDirectory = createTestDirectory();
  vi.stubEnv("DPWRITER_CACHE", cacheDirectory);
  vi.stubEnv("DPWRITER_PYPI_INDEX", `${index.origin}/simple`);
  vi.stubEnv("DPWRITER_LIBTORCH", undefined);
  const directory = join(cacheDirectory, "libtorch", `1.0-${PLATFORM_NAME}`);
  return { torch, runtime, cublas, wheels, index, directory, torchWheelPath: join(directory, torch.pin.filename) };
}

/** Apart from manifests, `directory` must hold exactly the files of `wheels`. */
function expectInstalled(directory, wheels) {
  const actual = readdirSync(directory, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile() && !entry.parentPath.endsWith(".manifests"))
    .map((entry) => join(entry.parentPath, entry.name))
    .map((path) => [relative(directory, path), readFileSync(path, "base64")]);
  const expected = wheels.flatMap(({ files }) => Object.entries(files));
  expect(Object.fromEntries(actual)).toEqual(
    Object.fromEntries(expected.map(([path, content]) => [path, content.toString("base64")])),
  );
}

/** The next wheel response stalls after PARTIAL_SIZE bytes. The promise resolves with it once they are on disk. */
async function stallNextDownload({ index, torchWheelPath }) {
  const { promise, resolve } = Promise.withResolvers();
  index.intercept = ({ wheel, isFile, response }) => {
    if (!isFile) return false;
    index.intercept = undefined;
    response.writeHead(200, { "content-length": wheel.pin.size }).write(wheel.bytes.subarray(0, PARTIAL_SIZE));
    resolve(response);
    return true;
  };
  const response = await promise;
  await vi.waitFor(() => expect(statSync(torchWheelPath).size).toBe(PARTIAL_SIZE), { timeout: 30_000 });
  return response;
}

function listRanges(index) {
  return index.listFileRequests().map(({ range }) => range);
}

describe.runIf(process.platform === "linux")("installing the pinned build", () => {
  test.each(["json", "html"])("installs cpu from a %s index, then adds cuda to the same directory", async (format) => {
    const { torch, runtime, cublas, wheels, index, directory } = await createFixture([
      ZipEntry.createSync("torch/__init__.py", Buffer.from("pass")),
      ZipEntry.createSync("torch/include/algorithm.sort.h", Buffer.from("//")),
      ZipEntry.createSymlink("torch/lib/link.so", "libtorch_cpu.so"),
    ]);
    index.format = format;
    const total = torch.pin.size + runtime.pin.size;
    expect([getDownloadBytes("cpu"), getDownloadBytes("cuda")]).toEqual([total, total + cublas.pin.size]);
    expect(findInstalledLibtorch("cpu")).toBeUndefined();

    const events = [];
    const libraryDirectory = await locateLibtorch("cpu", { onProgress: (event) => events.push(event) });
    expect(libraryDirectory).toBe(join(directory, "torch/lib"));
    expectInstalled(directory, [torch, runtime]);
    expect(events[0]).toEqual({
      type: "info",
      message: expect.stringContaining(`GB to download from ${index.origin}`),
    });
    expect(events.at(-1)).toEqual({
      type: "progress",
      task: "Downloading libtorch",
      done: total,
      total,
      unit: "bytes",
    });
    expect([findInstalledLibtorch("cpu"), findInstalledLibtorch("cuda")]).toEqual([libraryDirectory, undefined]);
    expect([getDownloadBytes("cpu"), getDownloadBytes("cuda")]).toEqual([0, cublas.pin.size]);

    expect(await locateLibtorch("cuda", {})).toBe(libraryDirectory);
    expect(await locateLibtorch("cuda", {})).toBe(libraryDirectory);
    expectInstalled(directory, wheels);
    expect(index.requests).toHaveLength(2 * wheels.length);
  });

  test("reinstalls only the wheel whose file was truncated or deleted", async () => {
    const { runtime, cublas, wheels, index, directory } = await createFixture();
    await locateLibtorch("cuda", {});
    truncateSync(join(directory, "nvidia/cu13/lib/libcudart.so.13"), 5);
    rmSync(join(directory, "nvidia/cu13/lib/libcublas.so.13.4"));
    expect(getDownloadBytes("cuda")).toBe(runtime.pin.size + cublas.pin.size);
    await locateLibtorch("cuda", {});
    expectInstalled(directory, wheels);
    expect(index.listFileRequests()).toHaveLength(5);
  });

  test("resumes after a dropped connection", async () => {
    const fixture = await createFixture();
    const stalled = stallNextDownload(fixture);
    const installation = locateLibtorch("cuda", {});
    (await stalled).destroy();
    await installation;
    expectInstalled(fixture.directory, fixture.wheels);
    expect(listRanges(fixture.index)).toEqual([undefined, `bytes=${PARTIAL_SIZE}-`, undefined, undefined]);
  });

  test("rejects with the abort reason, and the next call resumes", async () => {
    const fixture = await createFixture();
    const controller = new AbortController();
    const reason = new Error("cancelled");
    const stalled = stallNextDownload(fixture);
    const installation = locateLibtorch("cuda", { signal: controller.signal });
    await stalled;
    controller.abort(reason);
    await expect(installation).rejects.toBe(reason);
    expect(findInstalledLibtorch("cpu")).toBeUndefined();

    await locateLibtorch("cuda", {});
    expectInstalled(fixture.directory, fixture.wheels);
    expect(listRanges(fixture.index)[1]).toBe(`bytes=${PARTIAL_SIZE}-`);
  });

  test("does not download a complete wheel again, unless it was corrupted on disk", async () => {
    for (const isCorrupted of [false, true]) {
      const { torch, wheels, index, directory, torchWheelPath } = await createFixture();
      const controller = new AbortController();
      const onProgress = (event) => event.done === torch.pin.size && controller.abort();
      await expect(locateLibtorch("cuda", { signal: controller.signal, onProgress })).rejects.toThrow("aborted");
      if (isCorrupted) writeFileSync(torchWheelPath, Buffer.alloc(torch.pin.size));
      await locateLibtorch("cuda", {});
      expectInstalled(directory, wheels);
      expect(index.listFileRequests()).toHaveLength(isCorrupted ? 4 : 3);
    }
  });

  test("resumes the work of a killed process", async () => {
    const fixture = await createFixture();
    const moduleUrl = new URL(
      "../../../../../../src/engine/local/backends/torch/install/install-wheels.ts",
      import.meta.url,
    );
    const script = `
      const { installWheels } = await import(${JSON.stringify(moduleUrl)});
      await installWheels(${JSON.stringify([fixture.torch.pin])}, ${JSON.stringify(fixture.directory)}, {});`;
    const stalled = stallNextDownload(fixture);
    const child = spawn(process.execPath, ["--input-type=module", "--eval", script], { stdio: "inherit" });
    const exit = once(child, "exit");
    await Promise.race([stalled, exit]);
    child.kill("SIGKILL");
    expect(await exit).toEqual([null, "SIGKILL"]);
    // Backdating the lock makes it stale without a wait.
    utimesSync(`${fixture.directory}.lock`, 0, 0);
    const [stagingName] = readdirSync(join(fixture.directory, ".staging"));
    writeFileSync(join(fixture.directory, ".staging", stagingName, "file"), "partly extracted");

    await locateLibtorch("cuda", {});
    expectInstalled(fixture.directory, fixture.wheels);
    expect(listRanges(fixture.index)[1]).toBe(`bytes=${PARTIAL_SIZE}-`);
  });

  test("a concurrent call waits for the lock, and no wheel is downloaded twice", async () => {
    const fixture = await createFixture();
    const stalled = stallNextDownload(fixture);
    const first = locateLibtorch("cpu", {});
    const response = await stalled;
    const firstEvent = Promise.withResolvers();
    const second = locateLibtorch("cuda", { onProgress: firstEvent.resolve });
    expect((await firstEvent.promise).message).toMatch(/^Waiting for another process/);
    response.end(fixture.torch.bytes.subarray(PARTIAL_SIZE));
    expect(await second).toBe(await first);
    expectInstalled(fixture.directory, fixture.wheels);
    expect(fixture.index.listFileRequests()).toHaveLength(3);
  });

  test("discards a wheel that fails its checksum", async () => {
    const { torch, directory } = await createFixture();
    torch.bytes[100] ^= 1;
    await expect(locateLibtorch("cpu", {})).rejects.toThrow(/torch-1\.0.* does not match its checksum/);
    expectInstalled(directory, []);
  });

  test("rejects an entry outside the installation directory", async () => {
    const { directory } = await createFixture([ZipEntry.createSync("../outside.so", Buffer.from("x"))]);
    await expect(locateLibtorch("cpu", {})).rejects.toThrow('"../outside.so" is not a path inside the archive');
    expect(existsSync(join(directory, "../outside.so"))).toBe(false);
    expect(findInstalledLibtorch("cpu")).toBeUndefined();
  });

  test("checks disk space before the first request", async () => {
    const { cublas, index } = await createFixture();
    cublas.pin.extractedSize = 1e18;
    await expectError(
      locateLibtorch("cuda", {}),
      "ERR_LIMIT_EXCEEDED",
      /needs 1000000000\.00 GB of disk space.*DPWRITER_CACHE/,
    );
    expect(index.requests).toEqual([]);
  });

  test("names DPWRITER_CACHE when the cache is not a directory", async () => {
    await createFixture();
    vi.stubEnv("DPWRITER_CACHE", join(createTestDirectory({ file: "" }), "file"));
    await expectError(locateLibtorch("cpu", {}), "ERR_INVALID_SETTING", /ENOTDIR.*Set DPWRITER_CACHE/);
  });

  test.each([
    ["win32", /this platform is win32-.*WSL 2/],
    ["darwin", /supports Linux on x64 and arm64; this platform is darwin/],
  ])("rejects the platform %s", async (platform, expectedMessage) => {
    await createFixture();
    vi.spyOn(process, "platform", "get").mockReturnValue(platform);
    await expectError(locateLibtorch("cpu", {}), "ERR_UNSUPPORTED", expectedMessage);
    expect([findInstalledLibtorch("cpu"), getDownloadBytes("cpu")]).toEqual([undefined, 0]);
  });
});

describe.runIf(process.platform === "linux")("DPWRITER_PYPI_INDEX", () => {
  const AUTHORIZATION = `Basic ${btoa("reader:s3cret/@")}`;

  function setCredentials(index) {
    vi.stubEnv("DPWRITER_PYPI_INDEX", `${index.origin.replace("//", "//reader:s3cret%2F%40@")}/simple/`);
  }

  test.each(["link", "link with credentials", "redirect"])(
    "sends no credentials to the host of a %s",
    async (route) => {
      const { wheels, index, directory } = await createFixture();
      const fileServer = await startPackageIndex(wheels);
      setCredentials(index);
      if (route === "link") index.filesUrl = `${fileServer.origin}/files`;
      else if (route === "link with credentials") index.filesUrl = `${fileServer.origin.replace("//", "//a:b@")}/files`;
      else {
        index.intercept = ({ isFile, request, response }) =>
          isFile && response.writeHead(302, { location: fileServer.origin + request.url }).end();
      }
      const events = [];
      await locateLibtorch("cuda", { onProgress: (event) => events.push(event) });
      expectInstalled(directory, wheels);
      expect(new Set(index.requests.map(({ authorization }) => authorization))).toEqual(new Set([AUTHORIZATION]));
      expect(fileServer.requests.map(({ authorization }) => authorization)).toEqual([undefined, undefined, undefined]);
      expect(JSON.stringify(events)).not.toMatch(/reader|s3cret/);
    },
  );

  test.each([
    [
      "401",
      (response) => response.writeHead(401).end(),
      { code: "ERR_SERVER_SETUP" },
      /HTTP 401.*credentials in DPWRITER_PYPI/,
      1,
    ],
    [
      "404",
      (response) => response.writeHead(404).end(),
      { code: "ERR_NOT_FOUND" },
      /torch-1\.0.*HTTP 404.*DPWRITER_PYPI/,
      1,
    ],
    [
      "an empty page",
      (response) => response.end("<html></html>"),
      { code: "ERR_NOT_FOUND" },
      /does not list this file/,
      1,
    ],
    [
      "503",
      (response) => response.writeHead(503, { "retry-after": "0" }).end(),
      { name: "TransientError" },
      /HTTP 503/,
      6,
    ],
    ["a reset", (response) => response.destroy(), { name: "TransientError" }, /connection to http:\S+ failed/, 4],
  ])("reports %s without the credentials", async (_, respond, expectedError, expectedMessage, requestCount) => {
    const { index } = await createFixture();
    setCredentials(index);
    index.intercept = ({ response }) => respond(response);
    const error = await locateLibtorch("cpu", {}).catch((cause) => cause);
    expect(error).toMatchObject({ ...expectedError, message: expect.stringMatching(expectedMessage) });
    expect(inspect(error)).not.toMatch(/reader:|s3cret/);
    expect(index.requests).toHaveLength(requestCount);
  });

  test.each([
    "s3cret",
    "ftp://a:s3cret@HOST/",
    "http://HOST/s3cret@mirror/",
    "http://HOST#s3cret",
    "http://HOST?s3cret",
  ])("rejects %s without quoting it", async (template) => {
    const { index } = await createFixture();
    vi.stubEnv("DPWRITER_PYPI_INDEX", template.replace("HOST", new URL(index.origin).host));
    await expectError(
      locateLibtorch("cpu", {}),
      "ERR_INVALID_SETTING",
      /^DPWRITER_PYPI_INDEX must be an http or https URL(?!.*s3cret)/,
    );
    expect(index.requests).toEqual([]);
  });

  test("parses the links of HTML pages, however they are quoted and escaped", async () => {
    const link = fc.record({
      url: fc.webUrl({ withQueryParameters: true, withFragments: true }),
      quote: fc.constantFrom('"', "'", ""),
      ampersand: fc.constantFrom("&amp;", "&#38;", "&#x26;"),
      prefix: fc.constantFrom("<a href=", "<A\nHREF = ", '<a data-href="x" data-requires-python="&gt;=3" href='),
    });
    const property = fc.property(fc.array(link), (links) => {
      const anchors = links.map(({ url, quote, ampersand, prefix }) => {
        const escapedUrl = url.replaceAll("&", ampersand).replaceAll("'", "&#39;");
        return `${prefix}${quote}${escapedUrl}${quote}>wheel</a>`;
      });
      expect(parseProjectLinks(anchors.join(""), "text/html")).toEqual(links.map(({ url }) => url));
    });
    await fc.assert(property, { seed: 1 });
  });

  test.each(["{", "null", '{"files":[{}]}'])("finds no links in the malformed JSON page %s", (page) => {
    expect(parseProjectLinks(page, "application/vnd.pypi.simple.v1+json")).toEqual([]);
  });
});

describe.runIf(process.platform === "linux")("DPWRITER_LIBTORCH", () => {
  test.each(["torch/lib", "torch", "."])("accepts %s and downloads nothing", async (subdirectory) => {
    const { index } = await createFixture();
    const root = createTestDirectory({ "torch/lib/libtorch_cpu.so": "", "torch/lib/libtorch_cuda.so": "" });
    vi.stubEnv("DPWRITER_LIBTORCH", join(root, subdirectory));
    expect(await locateLibtorch("cuda", {})).toBe(join(root, "torch/lib"));
    expect([findInstalledLibtorch("cuda"), getDownloadBytes("cuda")]).toEqual([join(root, "torch/lib"), 0]);
    expect(index.requests).toEqual([]);
  });

  test("accepts a CPU build only for cpu", async () => {
    const root = createTestDirectory({ "libtorch/lib/libtorch_cpu.so": "" });
    vi.stubEnv("DPWRITER_LIBTORCH", root);
    expect(await locateLibtorch("cpu", {})).toBe(join(root, "libtorch/lib"));
    await expectError(
      locateLibtorch("cuda", {}),
      "ERR_INVALID_SETTING",
      /has no libtorch_cuda\.so, so it is not a CUDA build/,
    );
    expect(findInstalledLibtorch("cuda")).toBeUndefined();
  });

  test.each([
    ["missing", /missing does not exist/],
    [".", /has no libtorch_cpu\.so/],
  ])("rejects the path %s", async (subdirectory, expectedMessage) => {
    vi.stubEnv("DPWRITER_LIBTORCH", join(createTestDirectory(), subdirectory));
    await expectError(locateLibtorch("cpu", {}), "ERR_INVALID_SETTING", expectedMessage);
    expect(findInstalledLibtorch("cpu")).toBeUndefined();
  });
});
