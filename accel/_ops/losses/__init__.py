"""Cross entropy: of logits that exist, and of logits that are computed a tile at a time.

A tile has all the rows whose label is not ignored, in a range of the classes, and comes from torch's matrix product.
Forward keeps a few numbers for each row, such as its running log-sum-exp, and frees the tile. Backward computes each
tile again, turns it into its gradient, and multiplies that out. Each row of the weight's gradient comes from one
product, so it is rounded once, as torch's is.

Each pass over the tiles costs a product with every head that it reads, so passes are merged. A softmax is lazy too, and
so is the sum in its backward. The pass that needs them goes by `blocks` of an eighth of the rows at most. Passes are
not merged where the blocks would hold over 0.4 of the logits' size, as with few rows or many teachers. A row's
log-sum-exp is remembered from any pass that finds it. With few rows this is slow: at 256 tokens a block has 32, whose
product runs poorly.

    loss                                                                                products    torch's
    cross entropy, with or without a z-loss; entropy; the log-probabilities of labels          4          3
    those log-probabilities and the entropy                                                    5          3
    KL distillation                                                                            6          4

The backward of a softmax takes one more pass if the head is trained in a half type.
"""
