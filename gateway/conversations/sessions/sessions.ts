import { ApiError } from '../../ground/errors.js';
import type { Store } from '../../resources/store/store.js';
import type { TextThreads } from '../../resources/text/threads.js';
import type * as exporters from './export.js';
import { sessionKey } from './session-format.js';
import { readExchanges } from './session-record.js';

const notFound = (id: string) => new ApiError('notFound', `There is no session "${id}"; it may have expired`);

/** What a trainer does with whole sessions. */
export class Sessions {
  private readonly onThread;

  constructor(
    private readonly store: Store,
    threads: TextThreads,
  ) {
    this.onThread = threads.tasksOf<typeof exporters>(new URL('./export.js', import.meta.url));
  }

  /** Returns JSON text. */
  async export(id: string, exporter: keyof typeof exporters): Promise<string> {
    const [ids = []] = await this.store.read(sessionKey(id), ['exchanges']);
    if (ids.length === 0) throw notFound(id);
    return this.onThread(exporter, { id, exchanges: await readExchanges(this.store, sessionKey(id), ids) });
  }

  async delete(id: string): Promise<void> {
    if (!(await this.store.delete(sessionKey(id)))) throw notFound(id);
  }
}
