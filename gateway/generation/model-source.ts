import type { v1 } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';
import type { TextThreads } from '../resources/text/threads.js';
import { Model, type ModelOptions } from './model.js';

/** A gateway listens before any worker has described the model. Requests that come early wait for it here. */
export class ModelSource {
  readonly model: Promise<Model>;
  loaded = false;

  constructor(
    description: Promise<v1.DescribeResponse>,
    private readonly options: ModelOptions & { workerWait: number },
    threads: TextThreads,
    adapters: () => string[],
  ) {
    this.model = description.then((described) => {
      const model = new Model(described, options, threads, adapters);
      this.loaded = true;
      return model;
    });
  }

  get(): Promise<Model> {
    if (this.loaded) return this.model;
    const { workerWait } = this.options;
    return new Promise((resolve, reject) => {
      const late = new ApiError('unavailable', `No worker was available for ${workerWait} seconds.`, null, 'no_worker');
      setTimeout(reject, workerWait * 1000, late).unref();
      this.model.then(resolve, reject);
    });
  }
}
