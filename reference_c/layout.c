/* Which elements make up which block, at any rank. Both are numbered in C order. */
#include <stddef.h>

#include "reference.h"

/* The last block along an axis may be short. */
static int64_t blocks_along(const ref_layout *layout, int axis) {
    return (layout->shape[axis] + layout->block[axis] - 1) / layout->block[axis];
}

int64_t ref_element_count(const ref_layout *layout) {
    int64_t count = 1;
    for (int axis = 0; axis < layout->rank; axis++)
        count *= layout->shape[axis];
    return count;
}

int64_t ref_block_count(const ref_layout *layout) {
    int64_t count = 1;
    for (int axis = 0; axis < layout->rank; axis++)
        count *= blocks_along(layout, axis);
    return count;
}

int64_t ref_column_of(const ref_layout *layout, int64_t element) {
    return layout->rank == 0 ? 0 : element % layout->shape[layout->rank - 1];
}

int64_t ref_block_of(const ref_layout *layout, const int32_t *group_index, int64_t element) {
    int64_t block = 0, stride = 1;
    for (int axis = layout->rank - 1; axis >= 0; axis--) {
        int64_t coordinate = element % layout->shape[axis];
        bool regrouped = group_index != NULL && axis == layout->rank - 1;
        block += stride * (regrouped ? group_index[coordinate] : coordinate / layout->block[axis]);
        stride *= blocks_along(layout, axis);
        element /= layout->shape[axis];
    }
    return block;
}

int64_t ref_element_of(const ref_layout *layout, int64_t block, int64_t position) {
    int64_t element = 0, stride = 1;
    for (int axis = layout->rank - 1; axis >= 0; axis--) {
        int64_t start = block % blocks_along(layout, axis) * layout->block[axis];
        int64_t rest = layout->shape[axis] - start;
        int64_t length = rest < layout->block[axis] ? rest : layout->block[axis];
        element += stride * (start + position % length);
        stride *= layout->shape[axis];
        block /= blocks_along(layout, axis);
        position /= length;
    }
    return position == 0 ? element : -1;
}
