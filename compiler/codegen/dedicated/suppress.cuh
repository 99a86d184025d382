/* Non-maximum suppression. A block takes one row of boxes, in chunks of one box for each thread. A thread
 * first tests its box against those that earlier chunks kept. Then the block goes through the chunk in order,
 * and each box that is still there removes later ones. The work ends with the last candidate or the last
 * place. */
enum { SUPPRESS_THREADS = 256 };

struct suppression {
    int box_type, threshold_type, boxes, most;
};

struct box {
    float left, top, right, bottom, area;
    int group;
};

DEVICE struct box read_box(struct suppression work, const void *boxes, const int *groups, int at)
{
    struct box box = {read_float(boxes, work.box_type, 4 * at), read_float(boxes, work.box_type, 4 * at + 1),
                      read_float(boxes, work.box_type, 4 * at + 2),
                      read_float(boxes, work.box_type, 4 * at + 3)};
    box.area = (box.right - box.left) * (box.bottom - box.top);
    box.group = groups[at];
    return box;
}

/* Few boxes touch, so few take the division. */
DEVICE int suppresses(struct box a, struct box b, float threshold)
{
    float shared = fmaxf(fminf(a.right, b.right) - fmaxf(a.left, b.left), 0) *
                   fmaxf(fminf(a.bottom, b.bottom) - fmaxf(a.top, b.top), 0);
    return a.group == b.group && (shared > 0 || threshold < 0) &&
           shared / (a.area + b.area - shared) > threshold;
}

DEVICE void suppress(struct suppression work, const void *boxes, const int *groups, const void *limit,
                     int *kept, unsigned char *pool, int block)
{
    struct box *chunk = (struct box *)pool;
    int *is_there = (int *)(chunk + SUPPRESS_THREADS), row = block * work.boxes, count = 0;
    float threshold = read_float(limit, work.threshold_type, 0);
    kept += block * work.most;
    for (int first = 0; first < work.boxes && count < work.most && groups[row + first] >= 0;
         first += SUPPRESS_THREADS) {
        struct box own = read_box(work, boxes, groups, row + lesser(first + THREAD, work.boxes - 1));
        int stays = first + THREAD < work.boxes && own.group >= 0;
        for (int earlier = 0; earlier < count; earlier += SUPPRESS_THREADS) {
            chunk[THREAD] = read_box(work, boxes, groups, row + kept[lesser(earlier + THREAD, count - 1)]);
            barrier();
            for (int i = 0; stays && i < lesser(count - earlier, SUPPRESS_THREADS); i++)
                stays = !suppresses(chunk[i], own, threshold);
            barrier();
        }
        chunk[THREAD] = own;
        is_there[THREAD] = stays;
        barrier();
        /* A thread that is ahead clears only flags beyond the box that the others are about to find. */
        for (int i = 0; i < SUPPRESS_THREADS && count < work.most; i++) {
            if (!is_there[i])
                continue;
            if (THREAD == i)
                kept[count] = first + i;
            if (THREAD > i && suppresses(chunk[i], own, threshold))
                is_there[THREAD] = 0;
            count++;
            barrier();
        }
        barrier();
    }
    for (int at = count + THREAD; at < work.most; at += SUPPRESS_THREADS)
        kept[at] = -1;
}
