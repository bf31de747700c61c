// The studio's HTTP routes and its loopback server.
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync, statSync } from "node:fs";
import type { Server } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { serve } from "@hono/node-server";
import { serveStatic } from "@hono/node-server/serve-static";
import { type Context, Hono } from "hono";
import { bodyLimit } from "hono/body-limit";
import { stream } from "hono/streaming";
import type { z } from "zod";
import type { WriterOptions } from "../index.ts";
import { getErrorMessage, InputError, SettingError } from "../util/errors.ts";
import { parseJson } from "../util/files.ts";
import { PACKAGE_ROOT } from "../util/package.ts";
import { requireSameOrigin, requireToken, securityHeaders } from "./guard.ts";
import type { WriteEvent } from "./protocol.ts";
import { RunManager, startRunSchema } from "./run-manager.ts";
import { RunReader } from "./run-reader.ts";
import { RunsDirectory } from "./runs-directory.ts";
import { type WriterModel, WriteService, writeRequestSchema } from "./write-service.ts";

export interface StudioOptions extends Pick<WriterOptions, "local"> {
  runs: string;
  /** 0 selects a free port. */
  port: number;
  /** Models that the Write view offers in addition to the runs. */
  models?: readonly WriterModel[];
}

export interface Studio {
  /** Contains the token in its fragment, which browsers omit from requests and referrers. */
  url: string;
  /** Stops the server, and stops and saves the active run. */
  close(): Promise<void>;
}

const PAGE_DIRECTORY = join(PACKAGE_ROOT, "dist", "studio", "app");
const MAX_REQUEST_BYTES = 4 << 20;

export async function startStudio({ runs, port, models = [], local }: StudioOptions): Promise<Studio> {
  if (!existsSync(join(PAGE_DIRECTORY, "index.html")))
    throw new Error("The studio's page is not built: run `npm run build:page`");
  if (existsSync(runs) && !statSync(runs).isDirectory()) throw new SettingError(`--runs ${runs} is not a directory`);
  const runsDirectory = new RunsDirectory(runs);
  const writeService = new WriteService(runsDirectory, models, local);
  const runManager = new RunManager(runsDirectory);
  const token = randomBytes(24).toString("base64url");

  const app = new Hono()
    .use(securityHeaders, requireSameOrigin)
    .use("/api/*", requireToken(token))
    .use(bodyLimit({ maxSize: MAX_REQUEST_BYTES, onError: (c) => c.json({ error: "The request is over 4 MiB" }, 413) }))
    .route("/api", createWriteRoutes(writeService))
    .route("/api", createRunRoutes(runManager, new RunReader(runsDirectory, runManager)))
    .get("*", serveStatic({ root: PAGE_DIRECTORY }))
    .onError((error, c) => c.json({ error: getErrorMessage(error) }, error instanceof InputError ? 400 : 500));

  // The HTTP clients in this process need Node's global Request and Response, so Hono must not replace them.
  const server = serve({ fetch: app.fetch, hostname: "127.0.0.1", port, overrideGlobalObjects: false }) as Server;
  await once(server, "listening").catch((cause) => {
    throw new SettingError(`Cannot listen on port ${port} (${cause.code}): choose another with --port`, { cause });
  });
  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}/#token=${token}`,
    async close() {
      server.close().closeAllConnections();
      await Promise.all([writeService.close(), runManager.close()]);
    },
  };
}

async function parseBody<T>(c: Context, schema: z.ZodType<T>): Promise<T> {
  return parseJson(await c.req.text(), schema, "The request");
}

function createWriteRoutes(writeService: WriteService): Hono {
  return new Hono()
    .get("/models", async (c) => c.json(await writeService.listModelChoices()))
    .post("/write", async (c) => {
      const request = await parseBody(c, writeRequestSchema);
      c.header("Content-Type", "application/x-ndjson");
      return stream(c, async (lines) => {
        const send = (event: WriteEvent): Promise<unknown> => lines.writeln(JSON.stringify(event));
        // The request's signal aborts when its connection closes, for example when the tab is closed.
        await writeService.write(request, send, c.req.raw.signal).then(
          () => send({ type: "done" }),
          (error) => send({ type: "error", message: getErrorMessage(error) }),
        );
      });
    });
}

function createRunRoutes(runManager: RunManager, reader: RunReader): Hono {
  return new Hono()
    .get("/recipes", async (c) => c.json(await runManager.listRecipeChoices()))
    .get("/runs", async (c) => c.json(await reader.listRuns()))
    .get("/runs/:name", async (c) => c.json(await reader.readDetail(c.req.param("name"))))
    .get("/runs/:name/steps/:step{\\d+}", async (c) =>
      c.json(await reader.readStep(c.req.param("name"), Number(c.req.param("step")))),
    )
    .post("/runs", async (c) => {
      await runManager.start(await parseBody(c, startRunSchema));
      return c.json({});
    })
    .post("/runs/:name/:action{(?:stop|resume)}", async (c) => {
      await runManager[c.req.param("action") as "stop" | "resume"](c.req.param("name"));
      return c.json({});
    });
}
