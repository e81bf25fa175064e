// Which libraries and devices there are, and how to get what is missing.
import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { loadLibrary } from '../ground/onnx/c-api.js';
import type { Runtime } from '../ground/onnx/runtime.js';
import { findGpus } from './cuda/provider.js';

const providerFiles = ['libonnxruntime_providers_shared.so', 'libonnxruntime_providers_cuda.so'];
const driver = 'libcuda.so.1';
const toolkit = ['libcudart.so.13', 'libcublas.so.13', 'libcublasLt.so.13', 'libcurand.so.10', 'libcudnn.so.9'];

export interface Printer {
  print(line: string): void;
  item(name: string, finding: string): void;
}

/** `choice` is the device that the user asks for. */
export function surveyDevices(runtime: Runtime, choice: string, { print, item }: Printer): void {
  const { library, version } = runtime.api;
  print('Libraries');
  item(`onnxruntime ${version}`, library);
  const found = new Map([
    ...providerFiles.map((file) => [file, existsSync(join(dirname(library), file))] as const),
    ...[...toolkit, driver].map((file) => [file, loads(file)] as const),
  ]);
  for (const [file, present] of found) item(file, present ? 'found' : 'missing');

  print('\nDevices');
  const { count, obstacle } = findGpus(runtime);
  item('cpu', 'usable');
  for (let gpu = 0; gpu < count; gpu++) item(`cuda:${gpu}`, 'usable');
  if (count === 0) item('cuda', `not usable: ${obstacle ?? 'there is no GPU'}`);
  const wantsCuda = /auto|cuda/.test(choice);
  if (wantsCuda && !found.get(driver)) print('\nFor CUDA, install an NVIDIA driver of version 580 or later.');
  if (wantsCuda && [...providerFiles, ...toolkit].some((file) => !found.get(file))) print(installation(version));
}

function loads(file: string): boolean {
  try {
    loadLibrary(file);
    return true;
  } catch {
    return false;
  }
}

function installation(version: string): string {
  return `
For CUDA's libraries, on Linux x64 (2.4 GB; Python 3.11 or later is needed for this step only):
  pip install --target /opt/ort 'onnxruntime-gpu[cuda,cudnn]==${version}'
  export LD_LIBRARY_PATH=/opt/ort/nvidia/cu13/lib:/opt/ort/nvidia/cudnn/lib
  export TOKENWIRE_ORT_LIBRARY=/opt/ort/onnxruntime/capi/libonnxruntime.so.${version}`;
}
