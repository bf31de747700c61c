import { type Command, InvalidArgumentError } from "@commander-js/extra-typings";
import { SettingError } from "../../util/errors.ts";
import { listenForInterrupt, STOPPING_MESSAGE } from "../job.ts";
import {
  API_KEY_OPTION,
  appendValue,
  DEVICE_OPTION,
  formatExamples,
  parseDeviceOption,
  parseModel,
  SERVER_MODEL_OPTION,
} from "../options.ts";

function parsePort(text: string): number {
  if (!/^\d+$/.test(text) || Number(text) > 65_535) throw new InvalidArgumentError("Expected a port from 0 to 65535.");
  return Number(text);
}

export function addStudioCommand(program: Command): void {
  program
    .command("studio")
    .description("Start a local web app to write drafts, steer their plans and monitor runs.")
    .option("--runs <directory>", "directory that contains the runs and your configs", "runs")
    .option(
      "-m, --model <model>",
      "model to write with: a directory, hub id, GGUF file, URL or URL#MODEL; repeatable",
      appendValue,
    )
    .option(...SERVER_MODEL_OPTION)
    .option(...API_KEY_OPTION)
    .option("--port <number>", "port to listen on at 127.0.0.1; 0 selects a free port", parsePort, 7341)
    .option(...DEVICE_OPTION)
    .addHelpText("after", formatExamples("studio", "studio -m story.gguf --port 8000"))
    .action(async ({ runs, port, model: names = [], serverModel, apiKeyEnv, device }) => {
      const parsedModels = names.map((name) => parseModel(name, apiKeyEnv));
      // One server's key must not be sent to another server.
      if (
        (serverModel ?? apiKeyEnv) !== undefined &&
        parsedModels.filter((model) => typeof model === "object").length !== 1
      ) {
        throw new SettingError("--server-model and --api-key-env need exactly one --model that is a server's URL");
      }
      const models = parsedModels.map((model) =>
        typeof model === "object" ? { ...model, model: serverModel ?? model.model } : model,
      );
      const { startStudio } = await import("../../studio/server.ts");
      const studio = await startStudio({ runs, port, models, local: await parseDeviceOption(device) });
      const interrupted = new Promise<void>((resolve) => listenForInterrupt(resolve));
      console.log(`The studio is at ${studio.url}\nPress Ctrl-C to stop it.`);
      await interrupted;
      console.error(STOPPING_MESSAGE);
      await studio.close();
    });
}
