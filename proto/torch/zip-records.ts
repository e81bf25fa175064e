// Where the records of a zip file lie. Tensors are listed and read without waiting, so yauzl gets a reader that never does.
import { closeSync, fstatSync, openSync, readSync } from 'node:fs';
import yauzl from 'yauzl';

export interface ZipRecord {
  offset: number;
  bytes: number;
}

class BlockingReader extends yauzl.RandomAccessReader {
  constructor(private readonly descriptor: number) {
    super();
  }

  override read(buffer: Buffer, at: number, length: number, position: number, done: Done<number>): void {
    done(null, readSync(this.descriptor, buffer, at, length, position));
  }
}

type Done<Value> = (error: Error | null, value: Value) => void;

function now<Value>(start: (done: Done<Value>) => void): Value {
  let outcome: { error: Error | null; value?: Value } = { error: new Error('a record is empty') };
  start((error, value) => {
    outcome = { error, value };
  });
  if (outcome.error) throw outcome.error;
  return outcome.value as Value;
}

export function zipRecords(file: string): Map<string, ZipRecord> {
  const descriptor = openSync(file, 'r');
  try {
    const [reader, { size }] = [new BlockingReader(descriptor), fstatSync(descriptor)];
    const options = { lazyEntries: true, autoClose: false };
    const zip = now<yauzl.ZipFile>((done) => yauzl.fromRandomAccessReader(reader, size, options, done));
    const records = new Map<string, ZipRecord>();
    for (let count = 0; count < zip.entryCount; count++) {
      const entry = now<yauzl.Entry>((done) => {
        zip.removeAllListeners().on('error', done);
        zip.on('entry', (each) => done(null, each)).readEntry();
      });
      if (entry.isCompressed() || entry.isEncrypted()) throw new Error(`${entry.fileName} is compressed or encrypted`);
      const header = now<{ fileDataStart: number }>((done) => zip.readLocalFileHeader(entry, { minimal: true }, done));
      records.set(entry.fileName, { offset: header.fileDataStart, bytes: entry.compressedSize });
    }
    return records;
  } finally {
    closeSync(descriptor);
  }
}
