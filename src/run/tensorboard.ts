// TensorBoard event files: `Event` protobuf messages (tensorflow/core/util/event.proto) in TFRecord framing.
import { appendFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { crc32c } from "node:zlib";
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";

// @types/node does not declare this function yet.
declare module "node:zlib" {
  function crc32c(data: Uint8Array): number;
}

const EVENT_FIELDS = { wallTime: 1, step: 2, fileVersion: 3, summary: 5, sessionLog: 7 };
const SESSION_START = 1;

/**
 * Creates an event file, and returns a function that appends one step's metrics. Its session-start event makes readers
 * discard earlier files' events from `firstStep` on: the steps that a killed process ran after its last checkpoint.
 */
export async function openEventFile(
  directory: string,
  firstStep: number,
): Promise<(step: number, metrics: Record<string, number>) => Promise<void>> {
  const file = join(directory, `events.out.tfevents.${Date.now()}.dpwriter`);
  const sessionLog = new BinaryWriter().tag(1, WireType.Varint).int32(SESSION_START).finish();
  await writeFile(file, [
    encodeEvent(0, EVENT_FIELDS.fileVersion, Buffer.from("brain.Event:2")),
    encodeEvent(firstStep, EVENT_FIELDS.sessionLog, sessionLog),
  ]);
  return (step, metrics) => appendFile(file, encodeEvent(step, EVENT_FIELDS.summary, encodeSummary(metrics)));
}

function encodeSummary(metrics: Record<string, number>): Uint8Array {
  const writer = new BinaryWriter();
  for (const [name, value] of Object.entries(metrics)) {
    // The Hugging Face trainer uses the same tags.
    const tag = name.startsWith("eval_") ? name.replace("_", "/") : `train/${name}`;
    writer.tag(1, WireType.LengthDelimited).fork();
    // `float` throws for a finite value beyond float32's range; `fround` converts it to infinity.
    writer.tag(1, WireType.LengthDelimited).string(tag).tag(2, WireType.Bit32).float(Math.fround(value)).join();
  }
  return writer.finish();
}

function encodeEvent(step: number, fieldNumber: number, content: Uint8Array): Buffer {
  const writer = new BinaryWriter();
  writer.tag(EVENT_FIELDS.wallTime, WireType.Bit64).double(Date.now() / 1000);
  writer.tag(EVENT_FIELDS.step, WireType.Varint).int64(step);
  const event = writer.tag(fieldNumber, WireType.LengthDelimited).bytes(content).finish();
  const length = new BinaryWriter().fixed64(event.length).finish();
  return Buffer.concat([length, computeMaskedCrc(length), event, computeMaskedCrc(event)]);
}

/** CRC-32C, rotated and offset as TFRecord specifies. */
function computeMaskedCrc(data: Uint8Array): Uint8Array {
  const crc = crc32c(data);
  return new BinaryWriter().fixed32((((crc >>> 15) | (crc << 17)) + 0xa282ead8) >>> 0).finish();
}
